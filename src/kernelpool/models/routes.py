"""What stands in for a layer's `forward`: the pool's op, or torch's own where that would serve anyway."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch._C import _is_any_autocast_enabled, is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from kernelpool.dispatch import dispatcher
from kernelpool.dispatch.explain import intercept
from kernelpool.dispatch.library import PLAIN_TENSORS
from kernelpool.dispatch.warm import matcher_of
from kernelpool.ops.conv2d import conv2d
from kernelpool.ops.gemm import gemm
from kernelpool.runtime.choose import choices
from kernelpool.runtime.settings import local
from kernelpool.runtime.site import Site, site_of


@dataclass(frozen=True, slots=True)
class _Decision:
    function: Callable[..., Tensor]
    matches: Callable[[Tensor], bool]  # whether an input is just like the one that it was made for
    options: tuple[Any, ...]


class Route:
    """Holds no weights, so whatever moves, ties or replaces the layer's parameters goes on working."""

    layer_type: ClassVar[type[nn.Module]]
    own_methods: ClassVar[tuple[str, ...]]  # a layer that overrides one of these computes something else
    pool: ClassVar[Callable[..., Tensor]]
    vendor: ClassVar[Callable[..., Tensor]]

    def __init__(self, layer: Any) -> None:
        self.layer = layer
        self.kind = layer.extra_repr()  # layers of one kind share their decisions
        self.token = object()  # the key of this layer's latest decision, which must not keep the layer alive
        self.compiles_to_torch = False  # where torch won every example, a compiler may fuse the layer

    def options(self) -> tuple[Any, ...]:
        return ()

    def arguments(self, input: Tensor) -> tuple[Any, ...]:
        return input, self.layer.weight, self.layer.bias, *self.options()

    def __call__(self, input: Tensor) -> Tensor:  # named as in torch, since callers may pass it by keyword
        if is_dynamo_compiling():
            arguments = self.arguments(input)
            is_for_torch = self.compiles_to_torch or _is_for_torch(input, arguments[1])
            return self.vendor(*arguments) if is_for_torch else self.pool(*arguments)
        layer = self.layer
        try:
            # Skipping `Module.__getattr__` twice saves more than the rest of this function costs.
            weight, bias = layer._parameters["weight"], layer._parameters["bias"]
        except KeyError:  # pruned or parametrised
            weight, bias = layer.weight, layer.bias
        options = self.options()
        # Within a model, each question put to a tensor misses the CPU's caches, so the usual call asks two.
        # A nested tensor has no strides, and the matcher would end the process.
        last = local.plans.get(self.token)
        if last is not None and not getattr(input, "is_nested", True) and last.matches(input):
            if last.function is self.vendor:
                return self.vendor(input, weight, bias, *options)
            if last.options == options and type(weight) in PLAIN_TENSORS and not is_grad_enabled():
                return last.function(input, weight, bias, *options)
        if _is_for_torch(input, weight):
            return self.vendor(input, weight, bias, *options)
        # Both choices are right for any tensors, so the key need only tell most of those apart.
        layout = (input.shape, input.dtype, input.is_cuda, input.is_contiguous(), _is_any_autocast_enabled())
        try:
            decision = local.plans.get(key := (self.kind, options, layout))
        except TypeError:  # an option that was set to a list
            return self.pool(input, weight, bias, *options)
        if decision is None:
            return self._decide(key, (input, weight, bias, *options))
        local.plans[self.token] = decision
        return decision.function(input, weight, bias, *options)

    def shortcut(self, site: Site, input: Tensor) -> Callable[..., Tensor]:
        """The pool's op, for later calls with the same options."""
        return self.pool

    def _decide(self, key: tuple[Any, ...], arguments: tuple[Any, ...]) -> Tensor:
        """The decision lies among the plans, so that a new winner or `force` reopens it."""
        if (site := self.site(arguments)) is None:
            result, function = self.vendor(*arguments), self.vendor
        else:
            result = self.pool(*arguments)  # first, because this call logs the miss, or tunes
            function = self.vendor if is_served_by_vendor(site) else self.shortcut(site, arguments[0])
        if not (local.settings.tuning and arguments[0].is_cuda and torch.cuda.is_current_stream_capturing()):
            local.plans[key] = _Decision(function, matcher_of([arguments[0]]), arguments[3:])
        return result

    def site(self, arguments: tuple[Any, ...]) -> Site | None:
        """None where no kernel is needed, or the op refuses what torch may take, such as complex numbers."""
        if _is_for_torch(*arguments[:2]):
            return None
        try:
            found = intercept(self.pool, *arguments)
            while found:
                op, call = found
                site = site_of(op, call, local.settings.device_for(call.tensors[0].device).target)
                if isinstance(site, Site):
                    return site
                found = intercept(site, *call.flat)
        except (TypeError, ValueError):
            pass
        return None


class LinearRoute(Route):
    layer_type = nn.Linear
    own_methods = ("forward",)
    pool = staticmethod(gemm)
    vendor = staticmethod(functional.linear)


class ConvRoute(Route):
    layer_type = nn.Conv2d
    own_methods = ("forward", "_conv_forward")
    pool = staticmethod(conv2d)
    vendor = staticmethod(functional.conv2d)

    def options(self) -> tuple[Any, ...]:
        layer = self.layer
        return layer.stride, layer.padding, layer.dilation, layer.groups

    def shortcut(self, site: Site, input: Tensor) -> Callable[..., Tensor]:
        """Without checking the options again, which would make an eager layer slower than torch's."""
        dispatch, options = dispatcher(site.op), site.options
        return (
            (lambda x, w, bias, *_: dispatch((x, w, bias, None), options)) if input.ndim == 4 else self.pool
        )


def is_served_by_vendor(site: Site) -> bool:
    return next(choices(site, local.settings)).kernel.family == "vendor"


def _is_for_torch(input: Tensor, weight: Tensor) -> bool:
    """Sharded, quantised and fake tensors bring their own `linear` and `conv2d`.

    Training stays with torch too, whose autograd costs less than that of an op defined in Python.
    """
    return (
        type(input) not in PLAIN_TENSORS
        or type(weight) not in PLAIN_TENSORS
        or input.is_nested
        or input.layout != torch.strided
        or (is_grad_enabled() and (weight.requires_grad or input.requires_grad))
    )
