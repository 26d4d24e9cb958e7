"""The family that serves packed weights when no other reads their layout: it unpacks and calls again."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

from kernelpool.kernels.common.describe import Parameters
from kernelpool.manifest import CallableKernel
from kernelpool.manifest.matcher import LAYOUT_SUFFIX
from kernelpool.problem import Problem, problem_type
from kernelpool.target import Target

FAMILY = "unpacked"


def layout_fields(op: str) -> list[str]:
    return [
        field.name for field in dataclasses.fields(problem_type(op)) if field.name.endswith(LAYOUT_SUFFIX)
    ]


def call_unpacked(name: str, *flat: Any) -> Any:
    # Imported here because the catalogue is also read without torch.
    import torch

    from kernelpool.formats import layouts
    from kernelpool.runtime.op import op_named
    from kernelpool.runtime.settings import local, override

    op = op_named(name)
    inputs = layouts.unpacked(dict(zip(op.inputs, flat, strict=False)), op.weights)
    with override(forced=tuple(kernel for kernel in local.settings.forced if not kernel.endswith(FAMILY))):
        return getattr(torch.ops.kernelpool, op.problem.function)(*inputs, *flat[len(op.tensors) :])


@dataclasses.dataclass(frozen=True)
class Family:
    """It stands where a family's module would."""

    op: str

    def kernel(self) -> CallableKernel:
        is_packed = " or ".join(f"{field} != ''" for field in layout_fields(self.op))
        return CallableKernel(function=functools.partial(call_unpacked, self.op), requires=(is_packed,))

    def space(self, problem: Problem, target: Target) -> Iterator[Parameters]:
        if any(getattr(problem, field) for field in layout_fields(self.op)):
            yield {}
