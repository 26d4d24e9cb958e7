"""The MoE in fp64, with a bound on how far rounding can take each element from it.

Worst cases through two GEMMs would exceed the result itself. So each rounding counts as independent and
uniform over its widest step, and the variances are carried through the second GEMM.
"""

import torch
from torch import Tensor

from kernelpool.formats.eight_bits import LARGEST
from kernelpool.kernels.fused_moe.eager import (
    Arguments,
    activate,
    as_multiplied,
    expert_weights,
    gate_and_up,
    routed,
)
from kernelpool.runtime.op import Expected

_DEVIATIONS = 5  # of variances that are themselves about twice too large
_STEEPEST = 1.13  # no activation has a greater slope


def reference(*flat: object) -> list[Expected]:
    given = Arguments._make(flat)
    order, stretches = routed(given)
    tokens = order // max(given.topk_ids.shape[1], 1)
    weights = given.topk_weight.flatten()[order, None].double()
    early, late = (weights, torch.ones_like(weights))[:: 1 if given.weight_first else -1]
    # A matrix unit's error, relative to the root of the sum of the squared terms.
    summing = 2.0**-10 if given.w1.dtype in LARGEST and given.w1.is_floating_point() else 2.0**-14

    x = as_multiplied(given, given.x, given.a1_scale).double()
    inner, reach = x.new_empty((2, len(order), given.w1.shape[1]))
    for index, stretch in stretches:
        w, rows = (
            expert_weights(given, index, torch.float64, is_first=True),
            x[tokens[stretch]] * early[stretch],
        )
        inner[stretch] = rows @ w.T if given.bias1 is None else rows @ w.T + given.bias1[index]
        reach[stretch] = rows.square() @ w.square().T
    h, variance = _second_operand(given, inner, summing * (reach.sqrt() + inner.abs()))
    variance += (summing * h).square()

    # A token that names an expert several times gets the same error each time.
    ids = given.topk_ids
    repeats = (ids[:, :, None] == ids[:, None]).sum(-1).flatten()[order, None]
    total, spread = torch.zeros_like(x), torch.zeros_like(x)
    for index, stretch in stretches:
        w = expert_weights(given, index, torch.float64, is_first=False)
        y = h[stretch] @ w.T if given.bias2 is None else h[stretch] @ w.T + given.bias2[index]
        total.index_add_(0, tokens[stretch], y * late[stretch])
        noise = variance[stretch] @ w.square().T + _step(y, given.x.dtype).square() / 12
        spread.index_add_(0, tokens[stretch], noise * repeats[stretch] * late[stretch].square())
    return [Expected(total, _DEVIATIONS * spread.sqrt() + _step(total, given.x.dtype))]


def _second_operand(given: Arguments, inner: Tensor, slack: Tensor) -> tuple[Tensor, Tensor]:
    """The second GEMM's activations and their variance, when `inner` may be off by `slack`."""
    h, dtype = activate(given, inner), given.x.dtype
    if given.quantize_activations:
        # These steps are too coarse to count as noise: only values next to a threshold are in doubt.
        error = _carried(given, inner, slack)
        low, high = (as_multiplied(given, (h.abs() + way * error).clamp(min=0), None) for way in (-1, 1))
        return as_multiplied(given, h, None).double(), (high - low).double().square() / 4
    error = _carried(given, inner, slack + _step(inner, dtype) / 2)  # a kernel may store `inner` in 16 bits
    variance = error.square() / 3 + _step(h, dtype).square() / 12
    if not (largest := LARGEST.get(given.w1.dtype)):
        return h, variance
    scale = (
        h.abs().amax(-1, keepdim=True) / largest if given.a2_scale is None else given.a2_scale.reshape(1, 1)
    )
    h = h.clamp(-largest * scale, largest * scale)
    step = (
        scale * _step(h / scale, given.w1.dtype).nan_to_num(0)
        if given.w1.is_floating_point()
        else scale * 2**0.5
    )
    return h, variance + step.square() / 12


def _carried(given: Arguments, inner: Tensor, error: Tensor) -> Tensor:
    """The most that the activation makes of an error in its input."""
    (gate, up), (of_gate, of_up) = gate_and_up(given, inner.abs()), gate_and_up(given, error)
    if up is None or of_up is None:
        return _STEEPEST * of_gate
    return _STEEPEST * of_gate * (up + (given.activation == "swiglu")) + gate * of_up


def _step(values: Tensor, dtype: torch.dtype) -> Tensor:
    """No less than the gap between numbers of that dtype at these values."""
    mantissa_step = 2.0**-3 if dtype.itemsize == 1 else torch.finfo(dtype).eps
    return mantissa_step * values.abs().clamp(min=torch.finfo(dtype).tiny)
