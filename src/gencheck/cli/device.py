"""check-device: whether the reference can be trusted on a device."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import click

from gencheck.cli.help import Command

_FAULT = "rope-base"


@click.command("check-device", cls=Command)
@click.option("--device", help="cpu, cuda, cuda:1 or mps. By default, the first accelerator.")
def check_device(device: str | None) -> int:
    """Check that the reference computes correctly on a device. It needs no network and no model."""
    from gencheck.model.hub import quieten_libraries

    quieten_libraries()
    from gencheck.reference.device_check import first_device, save_random_model

    device, failed = first_device(device), 0
    with tempfile.TemporaryDirectory(prefix="gencheck-") as folder:
        (model := Path(folder, "model")).mkdir()
        save_random_model(model)
        for is_right, line in _results(model, device):
            click.echo(f"{'ok  ' if is_right else 'FAIL'}  {line}")
            failed += not is_right
    click.echo(
        f"\nThe reference is wrong on {device}; use --device cpu."
        if failed
        else f"\nThe reference is right on {device}."
    )
    return int(bool(failed))


def _results(folder: Path, device: str) -> Iterator[tuple[bool, str]]:
    from gencheck import api
    from gencheck.model.card import read_card
    from gencheck.records.events import Listener
    from gencheck.reference.device_check import differences_from_the_cpu
    from gencheck.reference.options import ReferenceOptions
    from gencheck.scorers.local import load_reference
    from gencheck.server.app import serving_in_background
    from gencheck.server.faults import parse_faults
    from gencheck.server.generator import Generator

    for what, measured, limit in differences_from_the_cpu(folder, device):
        yield measured <= limit, f"{what}: differs from the CPU's by {measured:.1e} (limit {limit:.0e})"
    engine = load_reference(read_card(str(folder)), ReferenceOptions("cpu"), Listener())
    for name, faults in (("a healthy engine", []), ("an engine with a wrong RoPE base", [_FAULT])):
        with serving_in_background(Generator(engine, parse_faults(faults))) as url:
            api.run(url, folder, depth="quick", collect_only=True, out=(replies := folder.with_suffix(".json")))
        for dtype in ("float32", "bfloat16"):
            run = api.audit(replies, model=folder, device=device, dtype=dtype)
            found = [finding.id for finding in run.findings if finding.severity != "info"]
            is_right = (run.verdict, found) == ("fail" if faults else "pass", faults)
            yield is_right, f"{name}, judged in {dtype}: {' '.join([run.verdict, *found])}"


COMMANDS = (check_device,)
