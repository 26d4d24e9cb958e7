"""What the rest of the library needs to know about an op. Each module of `ops/` fills one in."""

import importlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernelpool.problem import Problem, dtype_name, op_stem

TORCH_DTYPES = {
    dtype_name(dtype): dtype
    for dtype in (
        *(torch.bfloat16, torch.float16, torch.float32, torch.float64),
        *(torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.int8, torch.uint8, torch.int32, torch.int64),
    )
}


class Call(NamedTuple):
    tensors: tuple[Any, ...]  # the inputs, then the outputs; None for an absent input or an output not given
    options: tuple[Any, ...]

    @property
    def flat(self) -> tuple[Any, ...]:
        """The arguments of an op's functions and of callable kernels."""
        return (*self.tensors, *self.options)


class Spec(NamedTuple):
    """An output to allocate."""

    shape: Sequence[int]
    dtype: torch.dtype
    memory_format: torch.memory_format = torch.contiguous_format

    def empty(self, device: torch.device | str) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device=device, memory_format=self.memory_format)


@dataclass(frozen=True)
class Binding:
    """A call as kernels see it."""

    problem: Problem
    # By tensor name, where kernels see it in another shape. A view starts at its tensor's address.
    views: Mapping[str, Tensor] = field(default_factory=dict)
    scalars: Mapping[str, Any] = field(default_factory=dict)  # further facts, such as an epsilon


# For a call that no kernel takes as it is. It is called as a callable kernel is, and may call the op again.
Rewrite = Callable[..., Any]


class Expected(NamedTuple):
    value: Tensor  # in higher precision than the output, and in its shape
    bound: Tensor | float  # how far each element may be from it
    written: Tensor | None = None  # a mask, where some of the output must be left alone


class Data:
    """Makes an example's tensors: random, or small integers on which sums are exact."""

    def __init__(self, device: torch.device | str, *, exact: bool = False, seed: int = 0) -> None:
        self.device, self.exact = torch.device(device), exact
        self.generator = (
            None if self.device.type == "meta" else torch.Generator(self.device).manual_seed(seed)
        )

    def values(self, shape: Sequence[int], dtype: str, *, scale: float = 1.0, terms: int = 1) -> Tensor:
        """Normal values, or the whole range of an integer type.

        Exact values are -1, 0 and 1, sparse enough that a sum of `terms` of them is exact even in bf16.
        """
        kind = TORCH_DTYPES[dtype]
        if self.generator is None:
            return torch.empty(shape, dtype=kind, device=self.device)
        if not (self.exact or kind.is_floating_point):
            return self.integers(shape, torch.iinfo(kind).min, torch.iinfo(kind).max + 1, dtype)
        drawn = torch.empty(shape, device=self.device, dtype=torch.float32)
        if not self.exact:
            return drawn.normal_(0, scale, generator=self.generator).to(kind)
        reach = 1 / (1 - min(2 / 3, 1024 / terms))
        return drawn.uniform_(-reach, reach, generator=self.generator).trunc_().clamp_(-1, 1).to(kind)

    def scales(self, shape: Sequence[int], typical: float = 1.0) -> Tensor:
        """Positive fp32 factors within 2x of `typical`; exact ones are 0.5, 1 and 2."""
        if self.exact:
            return torch.exp2(self.integers(shape, -1, 2).float())
        return self.integers(shape, 1 << 19, 1 << 21).float() * math.ldexp(typical, -20)

    def integers(self, shape: Sequence[int], low: int, high: int, dtype: str = "int32") -> Tensor:
        """From `low` up to, but not including, `high`."""
        kind = TORCH_DTYPES[dtype]
        return torch.randint(
            low, high, tuple(shape), dtype=kind, device=self.device, generator=self.generator
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class Op:
    """Functions marked (flat) take the inputs, the outputs and the options, in that order."""

    problem: type[Problem]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    options: Mapping[str, str]  # by name, its type in a torch schema: "int", "float", "ScalarType?", "int[]"
    # (flat) Refuses bad arguments and describes the outputs. It also runs on fake tensors of symbolic size.
    check: Callable[..., Sequence[Spec]]
    # (flat) Runs once for each layout, on meta tensors, with every output present and not all empty.
    bind: Callable[..., Binding | Rewrite]
    example: Callable[[Any, Data], Call]  # a call that binds to the problem; it must work on meta too
    reference: Callable[..., Sequence[Expected]]  # (flat)
    # Plain torch ways to compute an example, by name. Each does its untimed preparation, such as a
    # re-layout, on the flat arguments and returns the function to time.
    peers: Callable[[Any], Mapping[str, Callable[..., Callable[[], Any]]]]
    samples: Sequence[Problem]  # small, ragged problems that between them reach every family
    is_exact: Callable[[Any], bool] = lambda problem: False  # on `Data(exact=True)`
    # (flat) For that example, where it needs a bound. Without this, the output must be `reference`, rounded.
    exact_reference: Callable[..., Sequence[Expected]] | None = None
    weights: tuple[str, ...] = ()  # the inputs that may be packed; `ops.layouts.with_layouts` sets it
    autocast: tuple[str, ...] = ()  # the inputs that autocast converts
    # (the outputs' gradients, the inputs, the options) to the inputs' gradients
    backward: Callable[..., Sequence[Tensor | None]] | None = None

    @property
    def name(self) -> str:
        return self.problem.op

    @property
    def tensors(self) -> tuple[str, ...]:
        return self.inputs + self.outputs


def op_named(name: str) -> Op:
    op: Op = importlib.import_module(f"kernelpool.ops.{op_stem(name)}").OP
    return op


def as_outputs(result: Any) -> tuple[Tensor, ...]:
    return tuple(result) if isinstance(result, tuple | list) else (result,)
