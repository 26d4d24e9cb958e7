"""The MoE in fp64, with a bound on how far rounding can take each element from it.

On random values, worst cases through two GEMMs would exceed the result itself. So each rounding counts as
independent and uniform over its step, and the variances are carried through the second GEMM. The exact
example has no such noise, and a bound of its own.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from kernelpool.formats import eight_bits
from kernelpool.kernels.fused_moe.eager import (
    Arguments,
    activate,
    as_multiplied,
    expert_weights,
    gate_and_up,
    routed,
)
from kernelpool.ops.checks import FP8, step_at
from kernelpool.runtime.op import Expected

_DEVIATIONS = 7  # a sum of uniform errors lies beyond them less than once in 10^10 times
_TRACE = 2.0**-9  # of the root of the sum of the squared terms


def reference(*flat: object) -> list[Expected]:
    given = Arguments._make(flat)
    pairs, dtype = _Pairs(given), given.x.dtype
    # A matrix unit's error, relative to the root of the sum of the squared terms.
    summing = 2.0**-10 if given.w1.dtype in FP8 else 2.0**-14
    inner, squares = pairs.first_product()
    h, variance = _second_operand(given, inner, summing * (squares.sqrt() + inner.abs()))
    variance += (summing * h).square()

    # A token that names an expert several times gets the same error each time.
    repeats = (given.topk_ids[:, :, None] == given.topk_ids[:, None]).sum(-1)
    total, spread = given.x.new_zeros((2, *given.x.shape), dtype=torch.float64)
    for tokens, slots, weight, y, noise in pairs.second_products(h, variance):
        total.index_add_(0, tokens, y * weight)
        noise += step_at(y, dtype).square() / 12
        spread.index_add_(0, tokens, noise * repeats[tokens, slots, None] * weight.square())
    return [Expected(total, _DEVIATIONS * spread.sqrt() + step_at(total, dtype))]


def exact_reference(*flat: object) -> list[Expected]:
    """Only large results round. Scales found on the fly are no powers of two, which leaves a trace."""
    given = Arguments._make(flat)
    pairs, dtype = _Pairs(given), given.x.dtype
    h = as_multiplied(given, activate(given, pairs.first_product()[0]), given.a2_scale).double()
    total, rounding, spread = given.x.new_zeros((3, *given.x.shape), dtype=torch.float64)
    for tokens, _, weight, y, squares in pairs.second_products(h, h.square()):
        total.index_add_(0, tokens, y * weight)
        rounding.index_add_(0, tokens, ((y.to(dtype) - y) * weight).abs())
        spread.index_add_(0, tokens, squares * weight.square())
    return [Expected(total, rounding + _TRACE * (1 + spread).sqrt() + step_at(total, dtype))]


class _Pairs:
    """The pairs of a token and an expert that is here, sorted by expert, through each GEMM."""

    def __init__(self, given: Arguments) -> None:
        order, self._stretches = routed(given)
        top = max(given.topk_ids.shape[1], 1)
        self._given, self._tokens, self._slots = given, order // top, order % top
        self._weights = given.topk_weight.flatten()[order, None].double()

    def first_product(self) -> tuple[Tensor, Tensor]:
        """The activation's input, and the sums of its terms' squares."""
        given = self._given
        x = as_multiplied(given, given.x, given.a1_scale).double()
        inner, squares = x.new_empty((2, len(self._tokens), given.w1.shape[1]))
        for index, stretch in self._stretches:
            w = expert_weights(given, index, torch.float64, is_first=True)
            rows = x[self._tokens[stretch]] * (self._weights[stretch] if given.weight_first else 1)
            inner[stretch] = rows @ w.T + (0 if given.bias1 is None else given.bias1[index])
            squares[stretch] = rows.square() @ w.square().T
        return inner, squares

    def second_products(self, h: Tensor, variance: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """For each expert: its tokens, their slots and weights, its results, and their variance."""
        given = self._given
        weights = torch.ones_like(self._weights) if given.weight_first else self._weights
        for index, stretch in self._stretches:
            w = expert_weights(given, index, torch.float64, is_first=False)
            y = h[stretch] @ w.T + (0 if given.bias2 is None else given.bias2[index])
            noise = variance[stretch] @ w.square().T
            yield self._tokens[stretch], self._slots[stretch], weights[stretch], y, noise


def _second_operand(given: Arguments, inner: Tensor, slack: Tensor) -> tuple[Tensor, Tensor]:
    """The second GEMM's activations and their variance, when `inner` may be off by `slack`."""
    h, dtype = activate(given, inner), given.x.dtype
    if given.quantize_activations:
        # These steps are too coarse to count as noise: only values next to a threshold are in doubt.
        error = _carried(given, inner, 2 * slack) + 2.0**-14 * h.abs()
        low, high = (as_multiplied(given, (h.abs() + way * error).clamp(min=0), None) for way in (-1, 1))
        return as_multiplied(given, h, None).double(), (high - low).double().square() / 4
    stored = step_at(inner, dtype) / 12**0.5  # a kernel may store `inner` in 16 bits
    variance = _carried(given, inner, slack.hypot(stored)).square() + step_at(h, dtype).square() / 12
    if not (largest := eight_bits.LARGEST.get(given.w1.dtype)):
        return h, variance
    if given.a2_scale is None:
        scheme = "1x128" if given.scale == "block" else "row"
        scale = eight_bits.spread(eight_bits.encode(h, scheme, given.w1.dtype)[1], scheme, h.shape).double()
    else:
        scale = given.a2_scale.reshape(1, 1).double()
    h = h.clamp(-largest * scale, largest * scale)
    step = scale * step_at(h / scale, given.w1.dtype) if given.w1.dtype in FP8 else scale
    return h, variance + step.square() / 12


def _carried(given: Arguments, inner: Tensor, error: Tensor) -> Tensor:
    """What the activation makes of independent errors in the gate and in the up projection."""
    of_gate = torch.zeros_like(error)
    gate_and_up(given, of_gate)[0].copy_(gate_and_up(given, error)[0])
    gate, up = (activate(given, inner + e) - activate(given, inner - e) for e in (of_gate, error - of_gate))
    return gate.hypot(up) / 2
