"""Each op as opaque `torch.library` ops, for `torch.compile`, autograd, autocast and tensor subclasses.

The kernel is chosen inside the op, at run time, so a dynamic size does not freeze the choice.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from kernelpool.runtime.op import Call, Op
from kernelpool.runtime.site import checked_outputs

PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
_library = torch.library.Library("kernelpool", "FRAGMENT")


def needs_torch(tensors: Sequence[Tensor | None]) -> bool:
    is_special = any(t is not None and (t.is_meta or t.is_neg()) for t in tensors)
    return is_special or is_intercepted(tensors) or _needs_gradient(tensors)


def is_intercepted(tensors: Sequence[Any]) -> bool:
    """Whether something in torch wants to see or change the call."""
    return bool(
        torch._C._is_any_autocast_enabled()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or any(isinstance(t, Tensor) and type(t) not in PLAIN_TENSORS for t in tensors)
    )


def define(op: Op, dispatch: Callable[..., Any]) -> Callable[[tuple[Any, ...], tuple[Any, ...]], Any]:
    """Register the op's torch ops, and return the function that calls the right one."""
    name, count = op.problem.function, len(op.inputs)
    fresh = _define(op, dispatch, name, fills_outputs=False)
    into = _define(op, dispatch, f"{name}_into", fills_outputs=True)
    # Apart from the plain op, because a Python autograd kernel would double the cost of calling that.
    differentiable = _define(op, dispatch, f"{name}_with_grad", fills_outputs=False)
    _register_gradient(op, differentiable)

    def through_torch(tensors: tuple[Any, ...], options: tuple[Any, ...]) -> Any:
        if not isinstance(tensors[0], Tensor) or not all(t is None or isinstance(t, Tensor) for t in tensors):
            checked_outputs(op, Call(tensors, options))
        if forward_ad._current_level >= 0 and any(map(_has_tangent, tensors)):
            raise NotImplementedError(f"kernelpool.{name} has no forward-mode gradient")
        inputs, outputs = _autocast(op, tensors[:count]), tensors[count:]
        needs_gradient = _needs_gradient(tensors)
        if all(output is None for output in outputs):
            return (differentiable if needs_gradient else fresh)(*inputs, *options)
        if needs_gradient:
            raise ValueError(f"{op.outputs[0]}= cannot be used where a tensor requires a gradient")
        if any(output is None for output in outputs):
            specs = op.check(*inputs, *outputs, *options)
            outputs = tuple(
                s.empty(inputs[0].device) if t is None else t for t, s in zip(outputs, specs, strict=True)
            )
        into(*inputs, *outputs, *options)
        return outputs[0] if len(outputs) == 1 else outputs

    return through_torch


def _define(op: Op, dispatch: Callable[..., Any], name: str, *, fills_outputs: bool) -> Any:
    parameters = [f"Tensor? {tensor}" for tensor in op.inputs]
    if fills_outputs:
        parameters += [f"Tensor(a{index}!) {tensor}" for index, tensor in enumerate(op.outputs)]
    count, absent = len(parameters), () if fills_outputs else (None,) * len(op.outputs)
    parameters += [f"{kind} {option}" for option, kind in op.options.items()]
    returns = "" if fills_outputs else ", ".join(["Tensor"] * len(op.outputs))
    _library.define(f"{name}({', '.join(parameters)}) -> ({returns})", tags=[torch.Tag.needs_exact_strides])
    has_lists = any("[" in kind for kind in op.options.values())

    def run(*flat: Any) -> Any:
        tensors, options = flat[:count] + absent, hashable(flat[count:]) if has_lists else flat[count:]
        if torch._C._is_any_autocast_enabled():
            with torch._C._DisableAutocast():
                result = dispatch(tensors, options, True)
        else:
            result = dispatch(tensors, options, True)
        return None if fills_outputs else result

    def describe(*flat: Any) -> Any:
        specs = checked_outputs(op, Call(flat[:count] + absent, hashable(flat[count:])))
        outputs = tuple(spec.empty(flat[0].device) for spec in specs)
        return None if fills_outputs else outputs[0] if len(outputs) == 1 else outputs

    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"kernelpool::{name}", describe, lib=_library)
    return getattr(torch.ops.kernelpool, name).default


def _register_gradient(op: Op, overload: Any) -> None:
    def remember(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.save_for_backward(*inputs[: len(op.inputs)])
        ctx.options = hashable(inputs[len(op.inputs) :])

    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        if op.backward is None:
            raise NotImplementedError(
                f"kernelpool.{op.problem.function} is for inference, and has no gradient"
            )
        return (*op.backward(*gradients, *ctx.saved_tensors, *ctx.options), *[None] * len(ctx.options))

    torch.library.register_autograd(overload, backward, setup_context=remember, lib=_library)


def _autocast(op: Op, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    kind = inputs[0].device.type
    if not (op.autocast and kind != "meta" and torch.is_autocast_enabled(kind)):
        return inputs
    dtype, eligible = torch.get_autocast_dtype(kind), (torch.float32, torch.float16, torch.bfloat16)
    return tuple(
        tensor.to(dtype)
        if name in op.autocast and tensor is not None and tensor.dtype in eligible
        else tensor
        for name, tensor in zip(op.inputs, inputs, strict=True)
    )


def _needs_gradient(tensors: Sequence[Tensor | None]) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def _has_tangent(tensor: Tensor | None) -> bool:
    return tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None


def hashable(options: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(tuple(option) if isinstance(option, list) else option for option in options)
