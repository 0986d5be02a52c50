"""--reference, against stand-ins that give prompt logprobs in vLLM's and SGLang's words."""

import pytest
import torch

import gencheck
from tests.engines.standins.loopback import serve
from tests.tiny import built_in, problems


def deployment(reference, owner):
    def respond(_method, path, body):
        if path == "/v1/models":
            return {"data": [{"id": "trusted", "owned_by": owner}]}
        ids = body.get("prompt") or body["input_ids"]
        with reference.lock, torch.no_grad():
            logprobs = reference.model(torch.tensor([ids])).logits[0].log_softmax(1)
        own, best = logprobs[range(len(ids) - 1), ids[1:]].tolist(), logprobs.topk(20)
        tops = [list(zip(*row, strict=True)) for row in zip(best.values.tolist(), best.indices.tolist(), strict=True)]
        rows = list(zip(own, ids[1:], tops, strict=False))
        if path == "/generate":
            chosen = [[value, token, None] for value, token, _ in rows]
            return {"meta_info": {"input_token_logprobs": chosen, "input_top_logprobs": [top for *_, top in rows]}}
        entries = [{t: {"logprob": v} for v, t in [*top, (value, token)]} for value, token, top in rows]
        return {"choices": [{"prompt_logprobs": [None, *entries]}]}

    return serve(respond)


@pytest.mark.parametrize(("owner", "faults", "expected"), [("vllm", [], []), ("sglang", ["bos"], ["bos"])])
def test_a_trusted_deployment_scores_the_tokens(tiny_reference, tiny, owner, faults, expected):
    with deployment(tiny_reference, owner) as trusted, built_in(tiny_reference, *faults) as url:
        run = gencheck.run(url, tiny, reference=trusted, depth="quick")
    assert (problems(run), run.noise.tokens > 250) == (expected, True)
    assert "need a local model" in run.checks[-1].note


def test_a_server_without_prompt_logprobs_is_refused(tiny_reference, tiny):
    with built_in(tiny_reference) as url, pytest.raises(gencheck.GencheckError, match="gives no prompt logprobs"):
        gencheck.run(url, tiny, reference=url, depth="quick", only="case", prompt="Hi", max_tokens=4)
