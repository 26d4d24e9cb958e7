"""What the commands that run a kernel take: a name in the pool, or a path that describes kernels."""

import os
from pathlib import Path
from typing import Annotated

import typer

from kernelpool.errors import KernelpoolError
from kernelpool.manifest import Kernel

Shapes = Annotated[
    list[str] | None,
    typer.Option(
        "--shape", help='A problem, such as "m=1 n=64 k=128". Default: the edges of what it claims.'
    ),
]
Device = Annotated[
    str | None, typer.Option(help="An architecture or AMD card; emulated if this machine has none.")
]


def kernels_named(name: str) -> list[Kernel]:
    from kernelpool.foreign.edit import describers
    from kernelpool.problem import problem_types
    from kernelpool.runtime import catalogue

    if os.access(name, os.F_OK):
        if not (found := describers(Path(name))):
            raise KernelpoolError(
                f"{name}: no manifest says how to launch it; `kernelpool kernel add` drafts one"
            )
        return found
    entered = (kernel for op in problem_types() for kernel in catalogue.foreign(op))
    if found := [kernel for kernel in entered if catalogue.is_named(kernel, name)]:
        return found
    try:
        return [catalogue.find(name)]
    except KernelpoolError as error:
        is_family = ":" not in name and catalogue.ops_with(name)
        advice = (
            "it is a family, so add its parameters, as `tune` prints them"
            if is_family
            else "see `kernelpool kernel list`"
        )
        raise KernelpoolError(f"{error}; {advice}") from None
