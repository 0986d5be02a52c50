"""The one contract that every adapter passes, with SmolLM2-135M-Instruct behind it."""

from gencheck.records.request import NEUTRAL, Request, Settings

FEATURES = {
    "tools",
    "chat_template_kwargs",
    "forced",
    "images",
    "prefill",
    "messages",
    "prompt",
    "prompt_ids",
    "prompt_logprobs",
    "top_level_schema",
    *Settings.model_fields,
}
COUNTING = "one, two, three, four, five, six,"
QUESTION = "<|im_start|>user\nRepeat this word once: apple<|im_end|>\n<|im_start|>assistant\n"


def check_contract(engine):
    info = engine.info
    assert info.kind != "unknown"
    assert info.target
    assert info.can("prompt") or info.can("messages")
    for route, offered in info.offers.items():
        assert set(offered) <= FEATURES
        neutral = {name: value for name, value in NEUTRAL.items() if name in offered}
        greedy = Request.raw(COUNTING, max_tokens=6, temperature=0, **neutral).but(route=route)
        if "prompt" in offered:
            _check_raw(engine, greedy, offered)
        if "messages" in offered:
            chat = Request.chat("What is the capital of France?", max_tokens=8, temperature=0, **neutral)
            assert "capital of France" in _answer(engine, chat.but(route=route)).text


def _check_raw(engine, greedy, offered):
    ending = greedy.but(prompt=QUESTION, max_tokens=40)
    counted, ended = engine.generate(greedy), engine.generate(ending)
    assert (counted.error, ended.error) == (None, None)
    assert counted.text.strip().startswith("seven, eight"), "the prompt is not echoed, and greedy is greedy"
    assert "apple" in ended.text.lower()
    if engine.info.gives_finish_reason:
        assert counted.finish_reason == "length"
    if engine.info.counts_are_exact:
        assert counted.completion_tokens in (None, 6)
        assert counted.prompt_tokens in (None, 12)
    assert counted.token_ids is None or len(counted.token_ids) == 6
    if "stream" in offered:
        assert _answer(engine, greedy.but(stream=True)).text.replace(" ", "") == counted.text.replace(" ", "")
    if "stop" in offered:
        assert "nine" not in _answer(engine, greedy.but(stop=[" eight"])).text
    if engine.info.takes_concurrent_requests:
        assert [reply.text for reply in engine.generate_together([greedy, greedy])] == [counted.text] * 2


def _answer(engine, request):
    reply = engine.generate(request)
    assert reply.error is None
    return reply
