"""The MoE's examples: a random one, and an exact one in which no rounding matters.

On random values, a right kernel's roundings to 8 bits move a result by several percent, and would hide
a small fault. In the exact example, x has each value twice, and a row of w1 meets the two with opposite
signs. So all products cancel but one, unless a kernel loses or mis-scales any. That one is so large that
every activation is a plain switch, whose few results no format rounds in more than one way.
"""

import torch
from torch import Tensor

from kernelpool.formats import eight_bits
from kernelpool.kernels.fused_moe.eager import Arguments, scale_shapes
from kernelpool.ops.matrices import as_slice
from kernelpool.ops.mxfp4 import exact_operand
from kernelpool.ops.schemas.dtypes import EIGHT_BITS
from kernelpool.ops.schemas.fused_moe import Moe
from kernelpool.ops.schemas.gemm_a8w8_blockscale import BLOCK, blocks
from kernelpool.ops.schemas.gemm_a16w4 import GROUP
from kernelpool.runtime.op import TORCH_DTYPES, Call, Data

_SATURATING = 16  # silu is within 2e-6 of 16 here, and of 0 at -16
_EXACT_TERMS = 256  # in an element of the output: few enough that each shows in bf16

Weights = tuple[Tensor, Tensor | None]
Operands = dict[str, Tensor | None]


def example(problem: Moe, data: Data) -> Call:
    operands = (_exact if data.exact else _random)(problem, data)
    listed = problem.mask or problem.e
    # Uniform routing, to distinct experts where there are enough.
    scores = data.integers((problem.t, max(listed, problem.top)), 0, 1 << 30)
    operands["topk_ids"] = scores.topk(problem.top).indices.int() % listed
    if problem.mask:
        operands["expert_mask"] = (data.integers((listed,), 0, 1 << 30).argsort() < problem.e).int()
    tensors = tuple(map(operands.get, Arguments._fields[: Arguments._fields.index("out") + 1]))
    return Call(tensors, (problem.act, problem.interleaved, problem.weight_first, problem.a))


def _random(problem: Moe, data: Data) -> Operands:
    x = data.values((problem.t, problem.d), problem.x_dtype)
    found: Operands = {"x": as_slice(x) if problem.sliced else x}
    for side, rows, k in ((1, problem.w1_rows, problem.d), (2, problem.d, problem.i)):
        found[f"w{side}"], found[f"w{side}_scale"] = _random_weights(problem, data, rows, k)
        if problem.bias:
            found[f"bias{side}"] = data.values((problem.e, rows), problem.x_dtype, scale=0.5)
        if problem.static:
            found[f"a{side}_scale"] = data.scales((1,), 8 / eight_bits.LARGEST[TORCH_DTYPES[problem.q]])
    return found | {"topk_weight": data.values((problem.t, problem.top), "fp32").softmax(-1)}


def _random_weights(problem: Moe, data: Data, n: int, k: int) -> Weights:
    """Weights and scales that keep the size of their input."""
    e, size = problem.e, k**-0.5
    if problem.q == "mxfp4":
        exponent = 126 - k.bit_length() // 2
        codes = data.integers((e, n, k // 2), 0, 256, "uint8")
        return codes, data.integers((e, n, k // GROUP), exponent - 1, exponent + 2, "uint8")
    spread = {"int8": 74, "fp8": 32, "fp8fnuz": 32}.get(problem.q, size)
    w = data.values((e, k, n) if problem.transposed else (e, n, k), problem.q, scale=spread)
    w = w.mT if problem.transposed else w
    if problem.q not in EIGHT_BITS:
        return w, None
    return w, data.scales(scale_shapes(w, problem.scale)[0], size / spread)


def _exact(problem: Moe, data: Data) -> Operands:
    t, d, i, e, top = problem.t, problem.d, problem.i, problem.e, problem.top
    dtype, half = TORCH_DTYPES[problem.x_dtype], d // 2
    columns = torch.arange(d, device=data.device)
    twins = torch.cat([columns[half : 2 * half], columns[:half], columns[2 * half :]])

    # Sizes differ so that scales do. They leave the activation's results a factor of 4 apart, because half
    # of the largest would be a tie in int8.
    groups = blocks(d) if problem.scale == "block" else 1
    sizes = _SATURATING << data.integers((t, groups), 0, 2) * (1 if problem.gated else 2)
    x = (_signs(data, t, d) * sizes[:, columns // BLOCK % groups])[:, columns.minimum(twins)].to(dtype)
    found: Operands = {"x": as_slice(x) if problem.sliced else x}

    w1, bias1 = _cancelling(problem, data, twins)
    found["w1"], found["w1_scale"] = _encoded(problem, data, w1, 0)

    w2 = torch.zeros((e, d, i), dtype=torch.int8, device=data.device)
    terms = min(max(_EXACT_TERMS // top, 4), i)
    share = i // terms  # a term each from as many runs of columns, which start anywhere
    places = torch.arange(terms, device=data.device) * share + data.integers((e, d, terms), 0, share)
    w2.scatter_(2, (places + data.integers((e, d, 1), 0, i)) % i, _signs(data, e, d, terms))
    # This brings the least term to about 1.
    exponent = -6 if problem.act == "swiglu" else -8 if problem.gated else -4
    found["w2"], found["w2_scale"] = _encoded(problem, data, w2, exponent)

    if problem.bias:
        found |= {"bias1": bias1.to(dtype), "bias2": data.integers((e, d), -4, 5).to(dtype)}
    if problem.static:
        found["a1_scale"], found["a2_scale"] = (torch.full((1,), s, device=data.device) for s in (2.0, 8.0))
    doubled = 0 if problem.weight_first else data.integers((t, top), 0, 2)
    return found | {"topk_weight": (_signs(data, t, top) << doubled).float()}


def _cancelling(problem: Moe, data: Data, twins: Tensor) -> tuple[Tensor, Tensor]:
    """w1 as -1, 0 and 1, and bias1, which takes the place of the one product in some rows."""
    e, i, d = problem.e, problem.i, problem.d
    w1 = data.integers((e, problem.w1_rows, d), -1, 2, "int8")
    w1[..., d // 2 : d // 2 * 2] = -w1[..., : d // 2]
    w1[..., d // 2 * 2 :] = 0

    def by_row(gate: Tensor, up: Tensor) -> Tensor:
        return (
            torch.stack([gate, up], 2 if problem.interleaved else 1).flatten(1, 2) if problem.gated else gate
        )

    place, sign = data.integers((e, i, 1), 0, d, "int64"), _signs(data, e, i, 1)
    # Swiglu gives 56 or -42, and must give just one: they are ties in MXFP4 and in the 8-bit formats.
    turn = _signs(data, e, i, 1) if problem.act != "swiglu" else -1 if problem.a == "fp4" else 1
    is_bias = data.integers((e, i, 1), 0, 4) < problem.bias
    place, sign, is_bias = by_row(place, place), by_row(sign, sign * turn), by_row(is_bias, is_bias)
    w1.scatter_(2, twins[place], 0).scatter_(2, place, sign * ~is_bias)
    return w1, _SATURATING * (sign * is_bias)[..., 0]


def _encoded(problem: Moe, data: Data, signs: Tensor, exponent: int) -> Weights:
    """`signs * 2**exponent` in the problem's format, under scales that differ. It may change `signs`."""
    if problem.q == "mxfp4":
        return exact_operand(data, signs, exponent)
    if problem.transposed:
        signs = signs.mT.contiguous().mT
    if problem.q not in EIGHT_BITS:
        return signs.to(TORCH_DTYPES[problem.q]).mul_(2.0**exponent), None
    lift = data.integers(scale_shapes(signs, problem.scale)[0], 0, 3, "int8")
    signs <<= eight_bits.spread(lift, "128x128", signs.shape) if problem.scale == "block" else lift
    return signs.to(TORCH_DTYPES[problem.q]), 2.0**exponent / (1 << lift)


def _signs(data: Data, *shape: int) -> Tensor:
    return 2 * data.integers(shape, 0, 2, "int8") - 1
