"""The tokens behind a text, when the engine split it otherwise than the tokenizer would."""

import numpy as np
import pytest

from gencheck.model.card import read_card
from gencheck.records.scores import NO_TOKEN, Replay, Scores
from gencheck.scorers.alignment import AlignedReply, Aligner


def always_wanting(token):
    def scores(replay):
        tokens = np.array([*replay.output, NO_TOKEN])
        rows = np.ones((len(tokens), 1))
        return Scores(
            prompt=replay.prompt,
            tokens=tokens,
            chosen=np.where(tokens == token, 9.0, 0.0),
            top_ids=(rows * [token, 1000]).astype(int),
            top_logits=rows * [9.0, 1.0],
            log_total=9 * rows[:, 0],
            end_logit=-rows[:, 0],
            usable=tokens != NO_TOKEN,
        )

    return lambda replays: list(map(scores, replays))


@pytest.mark.parametrize("piece", ["\n", "-", " "])
def test_a_run_of_one_token_is_not_read_as_the_longer_tokens_that_it_merges_into(tiny, piece):
    vocabulary = read_card(tiny).vocabulary
    (token,), merged = vocabulary.encode(piece), tuple(vocabulary.encode(piece * 48))
    reading = AlignedReply(Replay((5,), merged))
    Aligner(vocabulary, [2], always_wanting(token)).settle([reading])
    assert (len(merged) < 48, reading.replay.output) == (True, (token,) * 48)


def test_a_restored_space_is_not_held_against_the_engine_under_another_prompt(tiny):
    vocabulary = read_card(tiny).vocabulary
    (spaced,) = vocabulary.encode(" the")
    reading, score = AlignedReply(Replay((5,), tuple(vocabulary.encode("the the")))), always_wanting(spaced)
    Aligner(vocabulary, [2], score).settle([reading])
    (scores,) = score([reading.replay])
    usable = [list(reading.restrict(scores, after_another_prompt=other).usable[:2]) for other in (False, True)]
    assert (reading.replay.output, usable) == ((spaced, spaced), [[True, True], [False, True]])


@pytest.mark.parametrize(("wanted", "is_split_known", "usable"), [("t", False, 0), ("t", True, 2), ("x", False, 2)])
def test_under_a_fault_another_split_of_the_same_text_is_no_outlier(tiny, wanted, is_split_known, usable):
    vocabulary = read_card(tiny).vocabulary
    reading = AlignedReply(Replay((5,), tuple(vocabulary.encode("the end"))), 0, is_split_known=is_split_known)
    (scores,) = (score := always_wanting(*vocabulary.encode(wanted)))([reading.replay])
    assert Aligner(vocabulary, [2], score).until_another_reading(reading, scores).usable.sum() == usable
