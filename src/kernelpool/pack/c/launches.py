"""A packed kernel as a C function that declines a call, or lays out its arguments and launches."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from kernelpool.errors import ManifestError
from kernelpool.manifest import Arg, Launch, Prebuilt, TensorMap
from kernelpool.manifest.arguments import SCALARS, lay_out
from kernelpool.pack.c.expressions import Scope, member_of, string_of
from kernelpool.pack.c.problems import Interface
from kernelpool.problem import DTYPE_BYTES
from kernelpool.runtime.cuda import PORTABLE_CLUSTER_BLOCKS

_REALS = {"fp32": "float", "fp64": "double"}
_STARTS = {"any": "KP_ANY", "zero": "KP_ZERO", "kept_zero": "KP_KEPT_ZERO"}


@dataclass
class Codes:
    """The distinct functions, each with its number and the launches that use it."""

    uses: dict[tuple[bytes, str], tuple[int, list[Launch]]] = field(default_factory=dict)

    def number(self, image: bytes, launch: Launch) -> int:
        number, launches = self.uses.setdefault((image, launch.source.entry), (len(self.uses), []))
        launches.append(launch)
        return number

    def definitions(self) -> str:
        images = {
            image: number for number, image in enumerate(dict.fromkeys(image for image, _ in self.uses))
        }
        arrays = (
            f"static const unsigned char image_{number}[] __attribute__((aligned(16))) =\n{string_of(image)};"
            for image, number in images.items()
        )
        rows = []
        for (image, entry), (_, launches) in self.uses.items():
            shared = max(launch.shared for launch in launches)
            is_wide = any(math.prod(launch.cluster) > PORTABLE_CLUSTER_BLOCKS for launch in launches)
            rows.append(f"    {{image_{images[image]}, {string_of(entry.encode())}, {shared}, {is_wide:d}}},")
        return "\n".join([*arrays, "static const kp_code kp_codes[] = {", *rows, "};"])


def kernel_function(symbol: str, kernel: Prebuilt, interface: Interface, scope: Scope, codes: Codes) -> str:
    spaces = kernel.workspace
    slots = {name: f"call->tensors[{index}]" for index, name in enumerate(interface.tensors)}
    slots |= {space.name: f"spaces[{index}].address" for index, space in enumerate(spaces)} | {"0": "NULL"}
    unasked = (name for name in interface.layouts if not any(name in text for text in kernel.requires))
    lines = [
        f"const {interface.op}_facts *f = (const {interface.op}_facts *)call->facts;",
        "int bad = 0;",
        *(f"if (f->{member_of(name)}) return KP_NO_KERNEL;" for name in unasked),
        *(f"if (!{scope.c(text)}) return KP_NO_KERNEL;" for text in kernel.requires),
    ]
    for number, launch in enumerate(kernel.launches):
        lines += _prepared(number, launch, scope)
    rows = ", ".join(f"{{{scope.c(space.bytes)}, {_STARTS[space.starts]}, NULL}}" for space in spaces)
    lines += [
        f"kp_space spaces[] = {{{rows}}};" if spaces else "kp_space *spaces = NULL;",
        "if (bad) return KP_NO_KERNEL;",
        f"call->kernel = {string_of(kernel.name.encode())};",
        f"KP_TRY(kp_reserve(call, spaces, {len(spaces)}));",
        "if (!call->tensors) return KP_OK;",
    ]
    for number, (launch, image) in enumerate(zip(kernel.launches, kernel.images, strict=True)):
        lines += _launched(number, launch, slots, codes.number(image, launch))
    body = "\n".join(f"    {line}" for line in [*lines, "return KP_OK;"])
    return f"static kp_status {symbol}(kp_call *call) {{\n{body}\n}}\n"


def _prepared(number: int, launch: Launch, scope: Scope) -> Iterator[str]:
    """All that can make the kernel decline: its scalars, the geometry of its tensor maps, and its grid."""
    offsets, size = lay_out(launch.args)
    yield f"unsigned char buffer{number}[{max(size, 1)}] __attribute__((aligned(64))) = {{0}};"
    for arg, offset in zip(launch.args, offsets, strict=True):
        if arg.tensor_map:
            yield f"const kp_map map{number}_{offset} = {_geometry(arg.tensor_map, scope)};"
        elif not arg.is_address:
            yield _scalar(arg, f"buffer{number} + {offset}", scope)
    grid = ", ".join(scope.c(size) for size in (*launch.grid, "1", "1")[:3])
    yield f"const int64_t grid{number}[] = {{{grid}}};"
    yield f"bad |= !kp_is_grid(grid{number});"


def _launched(number: int, launch: Launch, slots: dict[str, str], code: int) -> Iterator[str]:
    offsets, size = lay_out(launch.args)
    for arg, offset in zip(launch.args, offsets, strict=True):
        if arg.is_address and arg.value not in slots:
            raise ManifestError(f"argument {arg.name} names {arg.value}, which the op does not have")
        if arg.tensor_map:
            yield f"KP_TRY(kp_encode(buffer{number} + {offset}, {slots[arg.value]}, &map{number}_{offset}));"
        elif arg.is_address:
            yield f"KP_PUT(const void *, buffer{number} + {offset}, {slots[arg.value]});"
    block, cluster = (_listed((*sizes, 1, 1)[:3]) for sizes in (launch.block, launch.cluster or [0]))
    shape = f"{block}, {cluster}"
    yield f"static const kp_shape shape{number} = {{{code}, {shape}, {launch.shared}, {launch.dependent:d}}};"
    yield f"KP_TRY(kp_launch(call, &shape{number}, grid{number}, buffer{number}, {size}));"


def _scalar(arg: Arg, place: str, scope: Scope) -> str:
    if arg.type in _REALS:
        return f"KP_PUT({_REALS[arg.type]}, {place}, {scope.c(arg.value)});"
    if arg.type.startswith("fp"):
        raise ManifestError(f"argument {arg.name} is {arg.type}, which has no form in C")
    bits, is_signed = 8 * SCALARS[arg.type].size, arg.type.startswith("i")
    kind = f"{'u' * (not is_signed)}int{bits}"
    limits = f"{f'INT{bits}_MIN' if is_signed else 0}, {'INT64' if bits == 64 else kind.upper()}_MAX"
    return f"KP_PUT({kind}_t, {place}, kp_within(&bad, {scope.c(arg.value)}, {limits}));"


def _geometry(tensor_map: TensorMap, scope: Scope) -> str:
    if tensor_map.dtype not in DTYPE_BYTES:
        raise ManifestError(f"a tensor map has the unknown type {tensor_map.dtype!r}")
    item = DTYPE_BYTES[tensor_map.dtype]
    shape = [f"(uint64_t){scope.c(size)}" for size in reversed(tensor_map.shape)]
    strides = [f"(uint64_t){scope.c(step)} * {item}" for step in reversed(tensor_map.strides)]
    im2col = [scope.c(number) for number in reversed(tensor_map.im2col)]
    parts = (_listed(part or ["0"]) for part in (shape, strides, tensor_map.box[::-1], im2col))
    return f"{{{item}, {len(shape)}, {tensor_map.swizzle}, {', '.join(parts)}}}"


def _listed(items: Sequence[object]) -> str:
    return f"{{{', '.join(map(str, items))}}}"
