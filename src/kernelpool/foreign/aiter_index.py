"""AITER's GEMM folders: code objects beside a CSV index. Each argument has a 16-byte slot of its own.

Only the launch without split-K is entered. The other adds into the output with floating-point atomics.
"""

from dataclasses import dataclass, replace
from pathlib import Path

from kernelpool.build.native import UNREACHED_ATOMICS
from kernelpool.build.signature import own_arguments
from kernelpool.errors import KernelpoolError, ManifestError
from kernelpool.foreign import conditions
from kernelpool.foreign.aiter_package import ORIGIN, REPOSITORY
from kernelpool.foreign.document import Faults
from kernelpool.isa import codeobject, containers
from kernelpool.manifest import Arg, Kernel, Launch, Manifest, Source, Workspace
from kernelpool.manifest.arguments import size_of
from kernelpool.problem import parse_cell
from kernelpool.tables import Row, read_table

_SLOT = 16
_THREADS = 256


@dataclass(frozen=True)
class _Family:
    op: str
    requires: tuple[str, ...]
    args: tuple[tuple[str, str, str], ...]  # name, type and value; a binary may stop short of the last ones
    workspace: tuple[Workspace, ...] = ()


def _ints(**values: str | int) -> tuple[tuple[str, str, str], ...]:
    return tuple((name, "u32", str(value)) for name, value in values.items())


def _pointers(**values: str) -> tuple[tuple[str, str, str], ...]:
    return tuple((name, "*", value) for name, value in values.items())


def _blas(out: str, x: str, w: str) -> tuple[tuple[str, str, str], ...]:
    return (
        *_pointers(D="out", C="0", A="x", B="w"),
        *(("alpha", "fp32", "1"), ("beta", "fp32", "0")),
        *_ints(
            strideD0=out, strideD1=0, strideC0=out, strideC1=0, strideA0=x, strideA1=0, strideB0=w, strideB1=0
        ),
        *_ints(Mdim="m", Ndim="n", Kdim="k"),
    )


_EIGHT_BITS = (
    *_pointers(C="out", A="x", B="w", SA="x_scale", SB="w_scale", BIAS="no_bias"),
    *_ints(M="m", Ndim="n", K="k", PA="k", PB="k", PC="2 * n", KS=1),
)
_NO_BIAS = (Workspace("no_bias", "4 * n", "zero"),)  # these kernels always add one
# By how the index's name starts.
_FAMILIES = {
    "bf16gemm": _Family(
        "gemm",
        ("x.dtype == 'bf16'", "k % 64 == 0"),
        (
            *_blas("n * (2 if out.dtype == 'bf16' else 4)", "2 * k", "2 * k"),
            *_ints(splitk=1, is_out_b16="out.dtype == 'bf16'"),
            *(*_pointers(Bias="bias"), *_ints(add_bias="bias"), *_pointers(ptr_semaphore="0")),
        ),
    ),
    "f4gemm": _Family(
        "a4w4",
        (
            "out.dtype == 'bf16'",
            "k % 256 == 0",
            "x_scale_layout == 'shuffled' and w_scale_layout == 'shuffled'",
        ),
        (
            *_blas("n", "k", "k"),
            *_pointers(ScaleA="x_scale", ScaleB="w_scale"),
            *_ints(
                strideScaleA0="k // 32",
                strideScaleA1=0,
                strideScaleB0="k // 32",
                strideScaleB1=0,
                log2_k_split=0,
            ),
        ),
    ),
    "i8gemm": _Family(
        "a8w8", ("x.dtype == 'int8' and out.dtype == 'bf16'", "k % 128 == 0"), _EIGHT_BITS, _NO_BIAS
    ),
    "fp8gemm_bf16_blockscale": _Family(
        "blockscale",
        (
            "x.dtype == w.dtype == ('fp8fnuz' if arch == 'gfx942' else 'fp8') and out.dtype == 'bf16'",
            "k % 128 == 0",
            "(column_scales or m == 1 or k == 128) and x_scale.span == 4 * m * (k // 128)",
        ),
        (*_EIGHT_BITS, *_ints(scale_m="m", scale_n="n // 128", scale_k="k // 128")),
        _NO_BIAS,
    ),
}


def load(index: Path) -> list[Kernel]:
    """No kernels for a CSV that is not one of these indexes."""
    family = next((each for start, each in _FAMILIES.items() if index.name.startswith(start)), None)
    if not family:
        return []
    kernels: list[Kernel] = []
    faults = []
    for row in read_table(index, {"knl_name", "co_name"}.issubset, "the columns knl_name and co_name"):
        try:
            kernels.append(_kernel(index, family, row))
        except (KernelpoolError, OSError) as error:
            faults.append(f"{row.place}: {error}")
    if faults:
        raise Faults(faults, kernels)
    return kernels


def _kernel(index: Path, family: _Family, row: Row) -> Manifest:
    cells = {name.replace("_", ""): cell for name, cell in row.cells.items()}
    rows, columns = (parse_cell(name, cells.get(name, ""), int) for name in ("tilem", "tilen"))
    if not (rows and columns):
        raise ManifestError("the tile is empty")
    is_shuffled, has_bias = (
        parse_cell(name, cells.get(name) or "0", bool) for name in ("bpreshuffle", "bias")
    )
    path = (index.parent / cells["coname"]).resolve()
    code = codeobject.parse(containers.read_file(path), str(path))
    if not (kernel := code.kernels.get(cells["knlname"])):
        raise ManifestError(f"{path} has no kernel {cells['knlname']}")
    args = _slots(family, kernel)
    requires = [f"arch == {code.arch!r}", *family.requires, f"n % {columns} == 0"]
    requires += ["w_layout == 'shuffled'"] if is_shuffled else []
    # The `clean` kernels write fp32 only by way of their semaphore and atomics.
    is_narrow = path.stem.startswith("bf16gemm_bf16") or path.stem.endswith("_clean")
    requires += ["out.dtype == 'bf16'"] if is_narrow else []
    requires += [f"m % {rows} == 0"] if "noBpreShuffle" in path.name else []  # it bounds no store
    mentioned = set().union(*map(conditions.names_in, requires), ["bias"] if has_bias else [])
    known = conditions.sample_facts(family.op).keys() - mentioned
    tensors = [arg.value for arg in args if arg.is_address and f"{arg.value}.span" in known]
    source = Source("binary", str(path), kernel.name, options={UNREACHED_ATOMICS: True})
    return Manifest(
        name=f"{family.op}.aiter_asm:arch={code.arch}:file={path.stem}",
        op=family.op,
        origin=ORIGIN,
        repository=REPOSITORY,
        requires=(*requires, *conditions.unsaid(family.op, tensors, mentioned, ())),
        launches=(Launch(source, args, (f"n // {columns}", f"cdiv(m, {rows})"), (_THREADS,)),),
        workspace=family.workspace,
    )


def _slots(family: _Family, kernel: codeobject.Kernel) -> tuple[Arg, ...]:
    """As many arguments as the binary has room for, each padded to the next, and the last to the end."""
    end = max((arg.offset + arg.size for arg in own_arguments(kernel)), default=0)
    args = [Arg(*arg) for arg in family.args[: end // _SLOT]]
    widths = [_SLOT] * (len(args) - 1) + [end - _SLOT * (len(args) - 1)]
    return tuple(replace(arg, padding=width - size_of(arg)) for arg, width in zip(args, widths, strict=False))
