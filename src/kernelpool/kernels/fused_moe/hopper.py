"""Sort, two persistent Hopper GEMMs and a sum, for 16-bit and 8-bit weights."""

from collections.abc import Iterator

from kernelpool.kernels.common.describe import Parameters, ints, launch, next_pow2
from kernelpool.kernels.fused_moe.hopper_projection import CONSUMERS, SLAB, hopper_projection
from kernelpool.kernels.fused_moe.kind import Kind
from kernelpool.kernels.fused_moe.stages import PAIRS, Projection, slots_for, sorted_manifest
from kernelpool.manifest import Arg, Launch, Manifest, TensorMap
from kernelpool.ops.schemas.fused_moe import Moe
from kernelpool.problem import DTYPE_BYTES
from kernelpool.target import Target, shared_limit

_ROW_BYTES = 128
_SLAB, _CONSUMERS = SLAB.value, CONSUMERS.value


def kernel(
    kind: str, slots: int, head: int, tail: int = 0, slabs2: int = 2, wide1: int = 1, wide2: int = 1
) -> Manifest:
    """Tiles of `head` + `tail` pairs. A step takes `wide` times 128 bytes of each row."""
    parsed = Kind.parse(kind)
    width = DTYPE_BYTES[parsed.q]
    bk1, bk2 = (wide * _ROW_BYTES // width for wide in (wide1, wide2))

    def project(projection: Projection, args: list[Arg]) -> Launch:
        w, (slabs, bk) = projection.w, (2, bk1) if projection.is_first else (slabs2, bk2)
        bn = _CONSUMERS * slabs * _SLAB
        shape, stride = (f"e * {w}.size1", projection.k), f"{w}.stride1"
        if projection.is_first and parsed.interleaved:
            shape, stride = ("e * i", "w1.stride1 + d"), "2 * w1.stride1"
        weights = Arg(
            "w", "tensormap", w, tensor_map=TensorMap(parsed.q, shape, (stride,), (_SLAB, bk), _ROW_BYTES)
        )
        transposing = _CONSUMERS * _SLAB * min(head, 64) * 2
        stages = (shared_limit("sm_90") - transposing - 1024) // ((bn + head + tail) * bk * width)
        tiles = {"HEAD": head, "TAIL": tail, "SLABS": slabs, "STAGES": min(stages, 8)}
        return launch(
            hopper_projection,
            [f"min(cus, {PAIRS} * {projection.strips(bn)})"],
            [weights, *args, *ints(w_row=f"{w}.stride1")],
            {**projection.constants, **tiles, "REGISTERS": 232 if parsed.q == "fp8" else 216},
            dependent=True,
            maxnreg=168,
        )

    requires = [
        f"d % {bk1} == 0",
        f"i % {bk2} == 0",
        "x.span < 1 << 31",
        f"max(t * d, {PAIRS} * i) < 1 << 31",
    ]
    requires += [f"{w}.stride0 == {w}.size1 * {w}.stride1 and {w}.stride1 >= {w}.size2" for w in ("w1", "w2")]
    requires += ["e * max(d, 2 * i) < 1 << 30"]
    requires += [f"{bk1} == {bk2} == 128 and not interleaved"] * parsed.block
    return sorted_manifest(parsed, head + tail, slots, project, requires)


def space(problem: Moe, target: Target) -> Iterator[Parameters]:
    kind = Kind.of(problem, target)
    if kind.layout != "packed" or kind.decode or kind.scaling == "mx" or (kind.block and kind.interleaved):
        return
    shared = {"kind": str(kind), "slots": slots_for(problem.top)}
    head = min(max(next_pow2(problem.crowd), 16), 64 if kind.block else 128)
    tail = 0 if problem.crowd <= head else 16 if kind.q == "fp8" and not kind.block else 32
    for slabs2 in (2, 1):
        yield {**shared, "head": head, "tail": tail, "slabs2": slabs2}
        if head <= 32 and not kind.block:
            yield {**shared, "head": head, "slabs2": slabs2, "wide1": 2, "wide2": 2}
    if tail == 32:
        yield {**shared, "head": head, "tail": 16}
