"""The numbers that decide a verdict, each with its unit and reason.

Noise (τ) and margins are in logits, and gains in nats. Measured values are for SmolLM2-135M and GPT-2 on llama.cpp.
A rule for broken text keeps its own numbers in its file, and p-values come from budget.py.
"""

# Coverage, as shares of the requests.

LEAST_JUDGED = 0.9
"""A pass allows for an occasional error, and no more."""
LEAST_JUDGED_IN_A_GROUP = 0.5
"""Many short raw prompts must not make up for chats that mostly fail."""
FAILING_SHARE = 0.25
"""From here, errors are the engine's fault and no accident. More retries than this leave a run inconclusive."""
FEWEST_FAILURES_IN_A_GROUP = 3
"""Requests. A group can be so small that one error is a quarter of it."""

# The noise limit, as multiples of the simulated noise. Kernels differ in how they round; coarse weights swamp that.

HEADROOM = {"2": 1.35, "3": 1.35, "4": 1.35, "fp4": 1.35, "32": 2.6, "fp16": 2.6, "bf16": 2.6}
USUAL_HEADROOM = 1.8
"""For 5 to 8 bits, and for the engine's own weights. Healthy Q8_0 shows 1.3 times its simulated noise."""
MOST_INSTABILITY = 6
"""By which a named cause may raise the limit. Granite with half its experts is four times as sensitive to rounding."""
CACHE_HEADROOM = 1.5
"""For a quantised KV cache."""
HEADROOM_WITH_LOGPROBS = {"8": 1.5}
"""They measure it so much better. Healthy Q8_0 shows 0.8 to 1.35 times its simulated noise."""
NOISE_FLOOR = 0.01
"""Logits. Two float32 kernels already differ by this."""
RELATIVE_NOISE = {"32": 0.015, "fp16": 0.055, "bf16": 0.45, "8": 1.0, "6": 2.3, "5": 4.0, "4": 6.8, "3": 12.0}
"""Against 8-bit weights, as simulated on SmolLM2-135M. It only labels precisions that were not simulated."""
RELATIVE_NOISE_OF_RARER_PRECISIONS = {"fp8": 5.0, "fp4": 10.0, "7": 1.5, "2": 20.0}
UNSIMULATED_NOISE = {
    name: 0.14 * ratio for name, ratio in (RELATIVE_NOISE | RELATIVE_NOISE_OF_RARER_PRECISIONS).items()
}
"""Logits. Where there are no weights to simulate with: 1.5 times what SmolLM2-135M shows."""

# Logprobs.

LEAST_SHARE_CHOSEN = 0.7
"""Of greedy tokens, to be first in the engine's own logprobs. A strong penalty turns a quarter of them."""
LEAST_NOISE_FOR_A_MISMATCH, DISHONEST_NATS = 0.25, 6
"""Noise is over half the mismatch. Tokens that rule this share out, by so many nats, come from other logits."""
FEWEST_PASSED_OVER, SHARE_OF_ONE_KIND = 2, 0.8
"""With no reference: the prompts on which an engine has to pass over its own first token, and the share of those tokens
that have to be repeats, or end tokens, for that to be the reason."""
BREAK_RATIO, BREAK_NATS = 2.0, 15
"""To say "from position N": the disagreement after it over that before, and the evidence, all positions being tried."""

# How many tokens it takes.

FEWEST_TOKENS = 24
"""To say anything of the noise."""
TOKENS_TO_MEASURE_NOISE = 150
"""To use the measured noise, and not the simulated one, in the other checks."""
TOKENS_TO_SEARCH_ON_GREEDY = 100
"""To search for causes on greedy replies alone."""
FEWEST_DRAWS = 100
"""Sampled with the same settings, to estimate a sampler."""

# Noise on other prompts than those on which it was measured.

TOLERANCE_FACTOR, TOLERANCE_FLOOR = 1.5, 0.08
"""Noise differs between prompts by up to half, and a near-exact engine still rounds."""
PROMPT_SPREAD, POSITION_SPREAD = 0.2, 0.3
"""Of the noise's logarithm in a healthy engine, between prompts and between positions. Measured: 0.14, 0.3."""
DECISIVE_TOLERANCES, DECISIVE_FLOOR = 4, 0.5
"""A lead of this many tolerances, plus the floor in logits, is not overturned by noise."""

SURE_LIMITS, SURE_FLOOR = 4, 0.25
"""A lead of this many noise limits, plus the floor in logits, holds on any healthy engine of that precision."""

# Outliers: tokens far behind the reference's first choice.

OUTLIER_RATE = 0.004
"""Of a healthy engine's tokens. Without token ids, a text now and then tokenises differently."""
OUTLIER_RATE_WITH_EXPERTS = 0.02
"""A routing tie moves single tokens by tens of nats."""
OUTLIER_RATE_IN_BROKEN_TEXT = 0.01
"""Broken text tokenises differently more often."""
OUTLIER_NOISES, OUTLIER_LIMITS = 8, 5
"""An outlier's margin, in multiples of τ and of its limit. Noise gives it to one token in 3,000."""
LEAST_OUTLIER_MARGIN = 1.5
"""Logits, however exact the engine."""
LEAST_OUTLIER_MARGIN_AT_A_FORK = 2.0
"""Logits. A baseline stores few rivals, in hundredths."""
FIRST_TOKENS = 3
"""A reply to another prompt shows in its first tokens. After them the reference follows the text."""
LEAST_COPIED_CHARACTERS = 16
"""Two prompts may well get the same shorter reply."""

# Causes.

LEAST_EFFECT = 0.1
"""By which a cause has to move the logits, as a share of the noise that is left. And by NOISE_FLOOR at least."""
WEIGHT_OF_SHARED_ERRORS = 2
"""Errors that all prompts share, as those of rounded weights, have about twice a normal variance in their tails."""
LOGPROBS_THAT_ERR_TOGETHER = 2.5
"""Along the direction of a cause, as measured on SmolLM2 and Granite. It sizes a first step, and the sensitivity."""
MOST_CAUSES = 4
MOST_LEFT_BY_A_LIKENESS = 0.35
"""Of the noise, for a cause that can only resemble the fault, such as the one RoPE base that a baseline holds."""
SAME_PENALTY = 0.03
"""A fitted penalty this near to the one in generation_config.json is that one."""
FORCED_PENALTY_NATS = 5
"""For a penalty that remains when the request turns it off."""
WRONG_POSITION_SHARE, FEWEST_WRONG_STARTS = 0.7, 4
"""Of the replies: those whose wrong first token another position has to predict, for that alone to name it."""
DATE_TOKENS = 2
"""By which another date in the chat template may change a prompt's length."""

# Stopping. Probabilities are those of a healthy engine doing the same.

SUREST_REPLY = 0.01
"""Rounding shifts the end token's logit alike everywhere, so no single reply is surer than this."""
MISSED_END_PROBABILITY, EARLY_END_PROBABILITY = 0.1, 0.05
"""Above these a reply is not counted as a sign at all."""
UNSEEN_TOKENS = 3
"""Counted beyond the text. Fewer may be the end token and a stripped space."""
CUT_SHORT_SHARE = 0.8
"""Of max_tokens. A text may tokenise into fewer tokens than were generated, but not by this much."""
WORDS_A_TOKEN, SPARE_WORDS = 2, 32
"""No tokenizer fits more words into max_tokens."""

# Sampling.

HOTTEST_DEFAULT = 1.2
"""The highest temperature that is assumed where none is known."""
NOISE_THAT_COULD_BE_SAMPLING, HOTTEST_HIDDEN_SAMPLING = 0.3, 2.5
"""Below the first nobody sets a temperature; above the second it is garbage."""
HEALTHY_FORK_RATE = 0.025
"""Of tokens. A cache or a batch changes the rounding, and forks a healthy engine at about one in a hundred."""
SALAD_TOKENS, SALAD_NATS = 16, 7.5
"""A stretch of this many tokens at this mean surprise is word salad. Sound text costs a small model 2 to 4 nats."""
RETOKENISED_HEAT = 1.5
"""Unlikely draws tokenise again into still less likely tokens, by up to this factor of the temperature."""
TRUNCATION_LEAK = 0.02
"""The share of draws that may cross a top-k, top-p or min-p edge, since noise moves the edge itself."""
OBEYED_NATS = 2
"""In favour of a penalty or a truncation, to say that it was applied."""

# The tokens that lead into broken text, in multiples of the noise limit: greedy, then sampled.

ONSET_OUTLIER_LIMITS = 6, 14
ONSET_DECISIVE_LIMITS, ONSET_DECISIVE_FLOOR = (10, 24), 4
"""One token this far behind is enough, since broken text follows it. The floor is in logits, for greedy replies."""

# Tools and reasoning.

OTHER_MARKUP_MARGIN = 2.0
"""Logits. A token of markup that was put back and is this far behind is not what the model wrote."""
FEWEST_GROWN_TOKENS = 6
"""By which a prompt grows if it holds a part of the request that was made 20 words longer."""
MOST_WORDS_IN_A_SMALL_DIFFERENCE = 8
"""Between two renderings of a chat. A few keys of a schema stay within this, and another preamble does not."""
DROPPED_SHARE = 0.6
"""Of the words of a part of a request. Some of them occur in the template's own text too."""

# Images.

IMAGE_NOISE_FLOOR = 0.04
"""Logits. Two JPEG decoders differ by this."""
IMAGE_HEADROOM = 1.5
"""For the simulated resampler and vision tower."""

# Baselines.

LEAST_BASELINE_SHARE, FEWEST_BASELINE_TOKENS = 0.8, 64
"""Of its tokens, to be compared. With a smaller share, this many tokens with noise within the limit will do."""
FAR_FORK = 2
"""In decisive margins. Noise gives it to fewer than one token in a million."""
FEWEST_BROKEN_PATHS = 5
"""Nothing is known past a fork, so a defect there has to show on this many prompts."""
MOST_WORD_FORKS = 0.4
"""Of the words, without logprobs. A healthy 4-bit engine forks from an 8-bit one at a third at most."""
LEAST_SELF_AGREEMENT = 0.85
"""Of a trusted engine's greedy tokens, when it is asked again."""
