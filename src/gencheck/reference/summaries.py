"""Boils full rows of logits down to what the statistics need."""

from collections.abc import Sequence

import numpy as np
import torch

from gencheck.records.scores import NO_TOKEN

TOP = 32
TOP_WHEN_SAMPLED = 128
_GROUP = 64
_TAIL_BINS, _TAIL_BIN_WIDTH = 40, 0.5
_LOWEST_LOGIT = -1e4


def _top(logits: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """As topk, but several times faster: the best logits all lie in the groups with the best maxima."""
    size = logits.shape[1]
    whole = size - size % _GROUP
    if whole < 2 * count * _GROUP:
        return logits.topk(min(count, size))
    groups = logits[:, :whole].unflatten(1, (-1, _GROUP)).amax(2).topk(count).indices
    steps = torch.arange(_GROUP, device=logits.device)
    leftover = (whole + steps[: size - whole]).expand(len(logits), -1)
    candidates = torch.cat([(groups[:, :, None] * _GROUP + steps).flatten(1), leftover], dim=1)
    values, places = logits.gather(1, candidates).topk(count)
    return values, candidates.gather(1, places)


def summarise(
    logits: torch.Tensor, tokens: Sequence[int], end_ids: Sequence[int], whole_distribution: bool
) -> dict[str, np.ndarray]:
    """Fields of Scores for these rows. It overwrites `logits`."""
    logits = logits.float()
    values, ids = _top(logits, TOP_WHEN_SAMPLED if whole_distribution else TOP)
    picks = torch.tensor(tokens, device=logits.device)
    chosen = logits.gather(1, picks.clamp(min=0)[:, None])[:, 0]
    fields = {
        "top_ids": ids.int(),
        "top_logits": values.clamp(min=_LOWEST_LOGIT),
        "chosen": torch.where(picks == NO_TOKEN, values[:, 0], chosen).clamp(min=_LOWEST_LOGIT),
        "end_logit": logits[:, list(end_ids)].amax(1) if end_ids else torch.full_like(chosen, _LOWEST_LOGIT),
    }
    if whole_distribution:
        bins = ((values[:, -1:] - logits) / _TAIL_BIN_WIDTH).nan_to_num(0).clamp_(0, _TAIL_BINS).long()
        counts = logits.new_zeros(len(logits), _TAIL_BINS + 1).scatter_add_(1, bins, logits.new_ones(1).expand_as(bins))
        counts[:, 0] -= values.shape[1]
        centres = (torch.arange(_TAIL_BINS, device=logits.device) + 0.5) * _TAIL_BIN_WIDTH
        fields |= {"tail_logits": values[:, -1:] - centres, "tail_counts": counts[:, :-1].clamp(min=0)}
    fields["log_total"] = logits.sub_(values[:, :1]).clamp_(min=-60).exp_().sum(1).log() + values[:, 0]
    return {name: field.cpu().numpy() for name, field in fields.items()}
