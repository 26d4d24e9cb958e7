"""The path that every call takes. Each line here is paid for on every call, so it does little."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from kernelpool.dispatch import cold, library
from kernelpool.dispatch.library import PLAIN_TENSORS
from kernelpool.runtime.op import Call, Op
from kernelpool.runtime.settings import local
from kernelpool.runtime.site import checked_outputs

MOST_PLANS = 1 << 14
_MOST_LAYOUTS = 64  # of one set of shapes, which are tried in turn


@functools.cache
def dispatcher(op: Op) -> Callable[[tuple[Any, ...], tuple[Any, ...]], Any]:
    """A function of the op's tensors (inputs, then outputs) and its options, which must be hashable."""

    def dispatch(tensors: tuple[Any, ...], options: tuple[Any, ...], is_inside_torch_op: bool = False) -> Any:
        if not is_inside_torch_op and (
            is_dynamo_compiling() or _len_torch_dispatch_stack() or forward_ad._current_level >= 0
        ):
            return through_torch(tensors, options)
        key: tuple[Any, ...] = (dispatch, options, is_inside_torch_op or is_grad_enabled() * 2)
        addresses: list[int] = []
        present: list[Tensor] = []
        try:
            for tensor in tensors:
                if tensor is None:
                    addresses.append(0)
                    key += (None,)
                elif type(tensor) in PLAIN_TENSORS or is_inside_torch_op:
                    address = tensor.data_ptr()
                    if address in addresses and id(tensor) in (seen := [*map(id, present)]):
                        key += (seen.index(id(tensor)),)  # a matcher refuses to be given one tensor twice
                    else:
                        present.append(tensor)
                        key += (tensor.shape, address & 15)
                    addresses.append(address)
                else:
                    layouts = None
                    break
            else:
                layouts = local.plans.get(key, ())
        except (RuntimeError, TypeError):  # a tensor that has no memory, or an option that is a list
            layouts = None
        if layouts is None:
            return unplanned(tensors, options, is_inside_torch_op)
        for matches, plan in layouts:
            if matches(*present):
                return plan(tensors, addresses)
        if not is_inside_torch_op and library.needs_torch(tensors):
            return through_torch(tensors, options)
        plan, is_final = cold.plan_for(op, Call(tensors, options))
        if len(local.plans) >= MOST_PLANS:
            local.plans.clear()
        if is_final:
            local.plans[key] = ((matcher_of(present), plan), *layouts[:_MOST_LAYOUTS])
        return plan(tensors, addresses)

    def unplanned(tensors: tuple[Any, ...], options: tuple[Any, ...], is_inside_torch_op: bool) -> Any:
        if is_inside_torch_op or not library.is_intercepted(tensors):
            checked_outputs(op, Call(tensors, options))  # it names the argument at fault
        if is_inside_torch_op:
            raise TypeError(f"kernelpool.{op.problem.function} needs tensors that have memory")
        return through_torch(tensors, options)

    through_torch = library.define(op, dispatch)
    return dispatch


def matcher_of(tensors: list[Tensor]) -> Callable[..., bool]:
    """Dynamo's check that tensors are like these, in one call: type, dtype, device, strides, need of a
    gradient, and the dispatch keys in force, which autocast, tracing and functorch change."""
    guards: Any = torch._C._dynamo.guards
    matches: Callable[..., bool] = guards.TensorGuards(
        *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
    ).check
    return matches
