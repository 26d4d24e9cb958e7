"""The `--target` of the commands that read binaries."""

import re
from typing import Annotated

import typer

from kernelpool.errors import KernelpoolError
from kernelpool.isa.targets import arch_of, known_arch


def architecture(target: str | None) -> str | None:
    """A card stands for its architecture. A whole AMD target ID, such as `gfx942:xnack-`, is kept."""
    if not target:
        return None
    name = target.lower()
    if re.fullmatch(r"gfx\w+(:\w+[+-])*", name):
        known_arch(arch_of(name))
        return name
    if re.fullmatch(r"sm_\d{2,3}[af]?", name):
        return name
    from kernelpool.pack.targets import wanted_targets

    archs = {wanted.target.arch for wanted in wanted_targets([target])}
    if len(archs) > 1:
        raise KernelpoolError(f"--target takes one architecture, not {target}")
    return archs.pop()


TargetOption = Annotated[
    str | None,
    typer.Option(callback=architecture, help="The architecture or card, for a bundle or a pool kernel."),
]
