"""A kernel as data. Every `Expression` is text in the language of `expression.py`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

BUILT_IN = "kernelpool"

Expression = str
Constant = bool | int | float | str | None


@dataclass(frozen=True)
class TensorMap:
    """A Hopper TMA descriptor over the tensor that its argument names. Dimensions run outermost first."""

    dtype: str
    shape: tuple[Expression, ...]
    strides: tuple[Expression, ...]  # in elements, without the innermost, which is 1
    box: tuple[int, ...]
    swizzle: int = 0  # in bytes; Triton chooses its own, Gluon and binaries use this one
    # For TMA's im2col mode over [N, H, W, C], with a box of (1, 1, pixels, channels): the lower corner, the
    # upper corner and the stride, each as a height and a width.
    im2col: tuple[Expression, ...] = ()


@dataclass(frozen=True)
class Arg:
    name: str
    type: str  # a scalar of `arguments.SCALARS`, a pointer such as "*bf16" or "*", or "tensormap"
    value: Expression  # for pointers and tensor maps: the name of a tensor or workspace, or "0"
    padding: int = 0  # zero bytes after it
    offset: int | None = None  # its place in the buffer; by default the next naturally aligned one
    tensor_map: TensorMap | None = None

    @property
    def is_address(self) -> bool:
        return self.type.startswith("*") or self.type == "tensormap"


@dataclass(frozen=True)
class Source:
    language: str  # a module of `kernelpool.build.languages`
    path: str  # a file; for Triton also a module's name
    entry: str
    constants: dict[str, Constant] = field(default_factory=dict)  # baked into the binary
    options: dict[str, Constant] = field(default_factory=dict)  # for the compiler


@dataclass(frozen=True)
class Launch:
    source: Source
    args: tuple[Arg, ...]
    grid: tuple[Expression, ...]  # in blocks
    block: tuple[int, ...] = ()  # in threads; a Triton build fills it in
    shared: int = 0  # dynamic shared memory; a Triton build puts its own below this much
    cluster: tuple[int, ...] = ()
    dependent: bool = False  # may start early, so it must wait before it touches global memory


@dataclass(frozen=True)
class Workspace:
    name: str
    bytes: Expression
    # "kept_zero" is zero when a launch starts, and each launch must leave it so: split-K counters.
    starts: Literal["any", "zero", "kept_zero"] = "any"


@dataclass(frozen=True, kw_only=True)
class _Described:
    name: str = ""  # `op.family` or `op.family:param=value:...`; the catalogue fills it in
    op: str = ""
    requires: tuple[Expression, ...] = ()
    atomics: bool = False  # has floating-point atomics, so its bits may differ from run to run
    origin: str = ""  # who wrote it
    repository: str = ""
    version: str = ""

    @property
    def family(self) -> str:
        return self.name.partition(":")[0].removeprefix(f"{self.op}.")

    @property
    def is_built_in(self) -> bool:
        return self.origin == BUILT_IN


@dataclass(frozen=True, kw_only=True)
class Manifest(_Described):
    launches: tuple[Launch, ...]
    workspace: tuple[Workspace, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Prebuilt(Manifest):
    """A kernel from a pack: each launch is complete and has its binary, for one architecture."""

    digest: str  # of the manifest that it was built from
    images: tuple[bytes, ...] = field(repr=False)


@dataclass(frozen=True)
class LibraryCall:
    """A call into a vendor's library, with all but the addresses worked out."""

    start: Callable[[int], None]  # takes the stream
    addresses: Any  # an array that `start` reads: of the op's tensors, and then of the workspace
    workspace_bytes: int


@dataclass(frozen=True, kw_only=True)
class CallableKernel(_Described):
    """Called with the op's inputs, outputs and options, in order, and returns the output or outputs.

    An output is None when the caller gave none. One that was given may be filled or ignored.
    """

    function: Callable[..., Any]
    # On a GPU, this gets a call's facts. What it returns, if anything, serves in place of the function.
    bind: Callable[[Any], LibraryCall | None] | None = None


Kernel = Manifest | CallableKernel
