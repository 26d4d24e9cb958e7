"""Short ways to write the manifest of a Triton function."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from kernelpool.kernels import DEPENDENT_LAUNCH
from kernelpool.manifest import Arg, Launch, Source, TensorMap
from kernelpool.manifest.expression import evaluate
from kernelpool.manifest.model import Constant
from kernelpool.problem import DTYPE_BYTES
from kernelpool.target import Target

Parameters = dict[str, Any]


def launch(
    function: Any,
    grid: Sequence[str | int],
    args: Iterable[Arg],
    constants: Mapping[str, Constant],
    *,
    warps: int = 4,
    stages: int = 1,
    dependent: bool = False,
    cluster: Sequence[int] = (),
    shared: int = 0,
    **options: Constant,
) -> Launch:
    """Arguments match the function's parameters by name. One that is not given is its default, or None.

    A `dependent` launch also sets the function's constant DEPENDENT, for `dependent.wait_for_inputs`.
    """
    constants = {**constants, "DEPENDENT": True} if dependent else dict(constants)
    options = {"num_warps": warps, "num_stages": stages, **options}
    source = Source("triton", function.fn.__module__, function.fn.__name__, constants, options)
    sizes = tuple(map(str, grid))
    return Launch(
        source, tuple(args), sizes, shared=shared, cluster=tuple(cluster), dependent=bool(dependent)
    )


def pointers(**dtypes: str | None) -> list[Arg]:
    """Pointers named as the op's tensors or workspaces are. One without a dtype is left out."""
    return [Arg(name, f"*{dtype}", name) for name, dtype in dtypes.items() if dtype]


def ints(*facts: str, wide: bool = False, **expressions: str | int) -> list[Arg]:
    """Integers: facts under their own names, and named expressions."""
    values = {**{name: name for name in facts}, **expressions}
    return [Arg(name, "i64" if wide else "i32", str(value)) for name, value in values.items()]


def strided(tensor: str, dtype: str, axes: int) -> list[Arg]:
    """The tuple (at, step0, step1, ...): a tensor's address and 64-bit strides."""
    steps = (Arg(f"{tensor}.step{axis}", "i64", f"{tensor}.stride{axis}") for axis in range(axes))
    return [Arg(f"{tensor}.at", f"*{dtype}", tensor), *steps]


def members(name: str, args: Iterable[Arg]) -> list[Arg]:
    """The arguments as one named tuple."""
    return [dataclasses.replace(arg, name=f"{name}.{arg.name}") for arg in args]


def tensor_map(name: str, tensor: str, dtype: str, box: Sequence[int], swizzle: int = 0) -> Arg:
    """A TMA descriptor over a tensor of as many dimensions as `box`. It needs `vectorisable`."""
    shape = tuple(f"{tensor}.size{axis}" for axis in range(len(box)))
    strides = tuple(f"{tensor}.stride{axis}" for axis in range(len(box) - 1))
    return Arg(name, "tensormap", tensor, tensor_map=TensorMap(dtype, shape, strides, tuple(box), swizzle))


def vectorisable(tensor: str, dtype: str, rank: int) -> list[str]:
    """Conditions: the last dimension is packed, and every row starts on a 16-byte boundary."""
    lanes = 16 // DTYPE_BYTES[dtype]
    rows = (f"{tensor}.stride{axis} % {lanes} == 0" for axis in range(rank - 1))
    return [f"{tensor}.align % 16 == 0", f"{tensor}.stride{rank - 1} == 1", *rows]


def under_2gib(*tensors: str) -> list[str]:
    """Conditions under which 32-bit offsets are enough, and AMD's buffer instructions can be used."""
    return [f"{tensor}.span < 1 << 31" for tensor in tensors]


def holds_on(target: Target, condition: str) -> bool:
    """For a condition on `arch` and `vendor` alone."""
    return bool(evaluate(condition, {"arch": target.arch, "vendor": target.vendor}))


def has_dependent_launch(target: Target) -> bool:
    return holds_on(target, DEPENDENT_LAUNCH)


def lanes_of(target: Target) -> int:
    """The threads in a warp."""
    return 64 if target.arch.startswith("gfx9") else 32


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def next_pow2(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()
