"""`optimize`: route a module's layers through the pool, in place."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from kernelpool.models.routes import ConvRoute, LinearRoute, Route, is_served_by_vendor
from kernelpool.problem import Problem
from kernelpool.runtime.choose import choices
from kernelpool.runtime.device import Device
from kernelpool.runtime.settings import local
from kernelpool.runtime.site import Site
from kernelpool.tuner import live

_ROUTES = (LinearRoute, ConvRoute)


@dataclass
class Optimization:
    """What `optimize` did. As a context manager, it undoes that on leaving."""

    routed: dict[str, nn.Module] = field(default_factory=dict)  # by the layer's name in the model
    skipped: dict[str, str] = field(default_factory=dict)  # why each other Linear or Conv2d was left alone
    kernels: dict[Problem, str] = field(default_factory=dict)  # what serves each problem of the examples

    def undo(self) -> None:
        """A layer whose `forward` something else has replaced since is left as that made it."""
        for layer in self.routed.values():
            if isinstance(vars(layer).get("forward"), Route):
                del layer.forward

    def __enter__(self) -> "Optimization":
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        lines = [f"layers routed through kernelpool: {len(self.routed)}"]
        lines += [f"  left {name}: {why}" for name, why in self.skipped.items()]
        lines += [f"  {problem}: {kernel}" for problem, kernel in self.kernels.items()]
        return "\n".join(lines)


def optimize(model: nn.Module, *examples: Any, tune: bool = True) -> Optimization:
    """Route the model's `nn.Linear` and `nn.Conv2d` layers through the pool, in place.

    Each example is one call's input: a tensor, a tuple of arguments or a dict of keywords. The model is run
    on each, in eval mode, and the problems that its layers meet are tuned, unless `tune=False`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    report = Optimization()
    routes: list[Route] = []
    for name, layer in model.named_modules():
        for kind in (kind for kind in _ROUTES if isinstance(layer, kind.layer_type)):
            if obstacle := _obstacle(layer, kind):
                report.skipped[name or "the model"] = obstacle
            else:
                report.routed[name] = layer
                routes.append(kind(layer))
    met = _record(model, routes, examples)
    by_device: dict[Device, dict[Problem, Site]] = {}
    for _, device, site in met:
        by_device.setdefault(device, {})[site.problem] = site
    for device, sites in by_device.items():
        if tune and not device.is_emulated:
            live.tune(list(sites), device, local.settings)
        report.kernels |= {
            problem: next(choices(site, local.settings)).kernel.name for problem, site in sites.items()
        }
    gaining = {route for route, _, site in met if not is_served_by_vendor(site)}
    for route, _, _ in met:
        route.compiles_to_torch = route not in gaining
    for route in routes:  # last, so that a failure above leaves the model as it was
        route.layer.forward = route
    return report


def _obstacle(layer: nn.Module, kind: type[Route]) -> str | None:
    for method in kind.own_methods:
        if getattr(type(layer), method) is not getattr(kind.layer_type, method):
            return f"{type(layer).__name__} has its own {method}"
        if method in vars(layer) and not isinstance(vars(layer)[method], Route):
            return f"its {method} has been replaced"
    if (mode := getattr(layer, "padding_mode", "zeros")) != "zeros":
        return f"it pads in {mode} mode"
    return None


def _record(
    model: nn.Module, routes: list[Route], examples: tuple[Any, ...]
) -> list[tuple[Route, Device, Site]]:
    met = []

    def recorder(route: Route) -> Any:
        def forward(input: Tensor) -> Tensor:
            arguments = route.arguments(input)
            if site := route.site(arguments):
                met.append((route, local.settings.device_for(input.device), site))
            return route.vendor(*arguments)

        return forward

    with contextlib.ExitStack() as stack:
        for route in routes:
            stack.enter_context(_setting(route.layer, "forward", recorder(route)))
        for module in model.modules():  # so that no running statistic is updated
            stack.enter_context(_setting(module, "training", False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        for example in examples:
            if isinstance(example, Mapping):
                model(**example)
            else:
                model(*example if isinstance(example, tuple) else (example,))
    return met


@contextlib.contextmanager
def _setting(module: nn.Module, name: str, value: object) -> Iterator[None]:
    attributes = vars(module)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)
