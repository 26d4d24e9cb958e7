"""The path that every call takes. Each line here is paid for on every call, so it does little."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _is_any_autocast_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
    is_grad_enabled,
)
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from kernelpool.dispatch import cold, library
from kernelpool.runtime.op import Call, Op
from kernelpool.runtime.settings import local
from kernelpool.runtime.site import checked_outputs

MOST_PLANS = 1 << 14
_PLAIN = (Tensor, torch.nn.Parameter)


@functools.cache
def dispatcher(op: Op) -> Callable[[tuple[Any, ...], tuple[Any, ...]], Any]:
    """A function of the op's tensors (inputs, then outputs) and its options, which must be hashable."""

    def dispatch(tensors: tuple[Any, ...], options: tuple[Any, ...], is_inside_torch_op: bool = False) -> Any:
        if not is_inside_torch_op and (
            is_dynamo_compiling()
            or _is_any_autocast_enabled()
            or _len_torch_dispatch_stack()
            or _is_tracing()
            or _are_functorch_transforms_active()
            or forward_ad._current_level >= 0
        ):
            return through_torch(tensors, options)
        layout: list[Any] = [dispatch, options, is_inside_torch_op or is_grad_enabled() * 2]
        addresses = []
        try:
            for t in tensors:
                if t is None:
                    addresses.append(0)
                    layout.append(None)
                elif type(t) in _PLAIN or is_inside_torch_op:
                    addresses.append(address := t.data_ptr())
                    layout += (
                        t.shape,
                        t.stride(),
                        t.dtype,
                        t.device,
                        address & 15,
                        t.requires_grad,
                        t.is_neg(),
                    )
                else:
                    break
            else:
                plan = local.plans.get(key := tuple(layout))
        except (RuntimeError, TypeError):  # a sparse tensor, or an option that is a list
            checked_outputs(op, Call(tensors, options))
            raise
        if len(addresses) < len(tensors):
            return through_torch(tensors, options)
        if plan is None:
            if not is_inside_torch_op and library.needs_torch(tensors):
                return through_torch(tensors, options)
            plan, is_final = cold.plan_for(op, Call(tensors, options))
            if len(local.plans) >= MOST_PLANS:
                local.plans.clear()
            if is_final:
                local.plans[key] = plan
        return plan(tensors, addresses)

    through_torch = library.define(op, dispatch)
    return dispatch
