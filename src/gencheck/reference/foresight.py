"""What a large model will cost, said before anything is downloaded or asked."""

from dataclasses import replace

from gencheck.model.card import ModelCard
from gencheck.records.events import Listener, duration
from gencheck.records.miniature import Recipe
from gencheck.reference.loading import empty_model, placed
from gencheck.reference.options import Neighbour, ReferenceOptions
from gencheck.reference.placement import Size
from gencheck.reference.timing import seconds_of_a_pass, seconds_of_a_quick_run, seconds_of_a_read

_SHARE_WORTH_MEMORY = 0.25  # Of a pass's time, for a read.
_SECONDS_WORTH_A_MINIATURE = 1800


def foresee(
    card: ModelCard, options: ReferenceOptions, listener: Listener, neighbour: Neighbour, *, is_brief: bool
) -> bool:
    """Whether to stream. It raises if the model cannot be run at all."""
    size = Size.of(empty_model(card))
    placement, free = placed(size, options, neighbour, card)
    is_read_quickly = seconds_of_a_read(size) < _SHARE_WORTH_MEMORY * seconds_of_a_pass(size, placement.device)
    if is_brief and neighbour.is_here and placement.device == "cpu" and is_read_quickly:
        placement, free = placed(size, replace(options, streamed=True), neighbour, card)
    listener.note(
        f"The reference has {size.parameters / 1e9:.1f}B parameters ({placement}). It takes about "
        f"{placement.bytes_needed / 1e9:.1f} GB of memory, and {free[placement.device] / 1e9:.0f} GB are free. "
        f"Judging a quick run takes about {duration(seconds_of_a_quick_run(size, placement))}."
    )
    if seconds_of_a_quick_run(size, placement) > _SECONDS_WORTH_A_MINIATURE and not card.gguf:
        listener.note("A miniature checks the engine's port of this model in seconds:")
        listener.command(Recipe(source=card.name).command("miniature"))
    return placement.streamed
