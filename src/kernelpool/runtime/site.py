"""A checked call, described by the facts that manifests are written over."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kernelpool.manifest.expression import Facts
from kernelpool.problem import Problem, dtype_name
from kernelpool.runtime.op import Binding, Call, Data, Op, Rewrite, Spec, op_named
from kernelpool.target import Target

WIDEST_ALIGNMENT = 16


@dataclass(frozen=True)
class Site:
    op: Op
    problem: Problem
    target: Target
    facts: Facts
    options: tuple[Any, ...]
    outputs: Sequence[Spec]


def checked_outputs(op: Op, call: Call) -> Sequence[Spec]:
    """Run the checks that every op shares, and then the op's own."""
    named = list(zip(op.tensors, call.tensors, strict=True))
    for name, tensor in named:
        if tensor is None and name != op.inputs[0]:
            continue
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or tensor.is_nested:
            raise TypeError(f"{name} must be a dense tensor, not {type(tensor).__name__}")
        if tensor.device != call.tensors[0].device:
            raise ValueError(f"{name} is on {tensor.device}, and {op.inputs[0]} on {call.tensors[0].device}")
    specs = op.check(*call.flat)
    for (name, given), spec in zip(named[len(op.inputs) :], specs, strict=True):
        if given is None:
            continue
        if given.dtype != spec.dtype:
            raise TypeError(f"{name} must be {spec.dtype}, not {given.dtype}")
        if tuple(given.shape) != tuple(spec.shape):
            raise ValueError(f"{name} must have shape {tuple(spec.shape)}, not {tuple(given.shape)}")
        if _overlaps_itself(given):
            raise ValueError(f"{name} is expanded or overlaps itself, so its elements share addresses")
    return specs


def site_of(op: Op, call: Call, target: Target) -> Site | Rewrite:
    specs = checked_outputs(op, call)
    count = len(op.inputs)
    shadows = [None if tensor is None else _shadow(tensor) for tensor in call.tensors]
    outputs = [s.empty("meta") if t is None else t for t, s in zip(shadows[count:], specs, strict=True)]
    if not any(output.numel() for output in outputs):
        return lambda *flat: [spec.empty(flat[0].device) for spec in specs]
    shadows[count:] = outputs
    binding = op.bind(*shadows, *call.options)
    if not isinstance(binding, Binding):
        return binding
    facts = {**binding.problem.values, **binding.scalars, **target_facts(target)}
    for name, shadow in zip(op.tensors, shadows, strict=True):
        if shadow is not None:
            facts |= _tensor_facts(name, binding.views.get(name, shadow))
    return Site(op, binding.problem, target, facts, call.options, specs)


def example_site(problem: Problem, target: Target) -> Site:
    """The site of the call that stands for a listed problem. It needs no device."""
    op = op_named(problem.op)
    site = site_of(op, op.example(problem, Data("meta")), target)
    assert isinstance(site, Site), f"the example of {problem} is rewritten"
    return site


def target_facts(target: Target) -> dict[str, Any]:
    return {"arch": target.arch, "vendor": target.vendor, "cus": target.cus}


def alignment(tensor: Tensor) -> int:
    """The largest power of two, up to 16, that divides the address. A meta tensor's offset stands for it."""
    start = tensor.storage_offset() * tensor.itemsize if tensor.is_meta else tensor.data_ptr()
    return math.gcd(int(start), WIDEST_ALIGNMENT)


def span(tensor: Tensor) -> int:
    """The bytes from the start of the first element to the end of the last."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize if tensor.numel() else 0


def strides(tensor: Tensor) -> list[int]:
    """A dimension of size 1 has any stride in torch; here it has the one that a packed tensor would."""
    steps, packed = list(tensor.stride()), 1
    for axis in reversed(range(tensor.ndim)):
        if tensor.shape[axis] == 1:
            steps[axis] = packed
        packed = max(packed, steps[axis] * tensor.shape[axis])
    return steps


def _shadow(tensor: Tensor) -> Tensor:
    offset = alignment(tensor) % WIDEST_ALIGNMENT // tensor.itemsize
    storage = torch.empty(offset + span(tensor) // tensor.itemsize, dtype=tensor.dtype, device="meta")
    return storage.as_strided(tensor.shape, tensor.stride(), offset)


def _tensor_facts(name: str, view: Tensor) -> dict[str, Any]:
    facts = {"dtype": dtype_name(view.dtype), "align": alignment(view), "span": span(view)}
    for axis, (size, step) in enumerate(zip(view.shape, strides(view), strict=True)):
        facts |= {f"size{axis}": size, f"stride{axis}": step}
    return {f"{name}.{fact}": value for fact, value in facts.items()}


def _overlaps_itself(tensor: Tensor) -> bool:
    reach = 1
    for step, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)) if tensor.numel() else ():
        if size > 1 and step < reach:
            return True
        reach += step * (size - 1)
    return False
