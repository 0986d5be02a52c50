import numpy as np
import pytest
import torch

from gencheck.records.scores import ModelChange
from gencheck.reference import device_check
from gencheck.reference.replay import Reference
from tests.tiny import reference_of


@pytest.mark.long
def test_the_cpu_passes_with_no_network(command, monkeypatch):
    monkeypatch.setattr("huggingface_hub.list_repo_tree", None)
    status, out, _ = command("check-device", "--device", "cpu")
    assert (status, out.count("ok  "), "fail rope-base" in out) == (0, 9, True)


def test_a_missing_device_is_one_sentence(command):
    status, _, err = command("check-device", "--device", "cuda:63")
    assert (status, "There is no device cuda:63" in err) == (2, True)


def test_a_device_that_rounds_like_tf32_fails(tmp_path, monkeypatch):
    class Coarse(Reference):
        def __init__(self, card, options, *rest):
            self.rounding = "32" if options.device == "coarse" else None
            super().__init__(card, device_check.ReferenceOptions("cpu", options.dtype), *rest)

        def score(self, jobs):
            return super().score([(replay, ModelChange(rounding=self.rounding)) for replay, _ in jobs])

    device_check.save_random_model(tmp_path)
    monkeypatch.setattr(device_check, "Reference", Coarse)
    first = next(device_check.differences_from_the_cpu(tmp_path, "coarse"))
    assert first.measured > 5 * first.limit

    model, ids = reference_of(tmp_path).model, torch.arange(300, 400)[None]
    with torch.no_grad():
        single, double = model(ids).logits.topk(24).values.numpy(), model.double()(ids).logits.topk(24).values.numpy()
    assert 0 < np.sqrt(np.mean((single - double) ** 2)) < first.limit / 5
