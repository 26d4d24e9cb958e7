"""What would serve a call, and why."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kernelpool.dispatch.library import hashable
from kernelpool.problem import Problem, problem_types
from kernelpool.runtime import catalogue
from kernelpool.runtime.choose import choices, competitors, why_not
from kernelpool.runtime.op import Call, Op, op_named
from kernelpool.runtime.settings import local
from kernelpool.runtime.site import Site, site_of
from kernelpool.target import Target


@dataclass(frozen=True)
class Explanation:
    target: Target
    problem: Problem | None  # None, as is the kernel, where the call is so trivial that none is needed
    kernel: str | None
    reason: str
    others: dict[str, str]  # why each other kernel or family would not serve

    def __str__(self) -> str:
        head = [
            f"{self.problem or 'this call'} on {self.target}",
            f"runs {self.kernel or 'no kernel'}: {self.reason}",
        ]
        return "\n".join([*head, *(f"  not {name}: {why}" for name, why in self.others.items())])

    __repr__ = __str__


class _Intercepted(BaseException):
    """Carries a call out of the public function before anything is launched."""


class _Interceptor(TorchDispatchMode):
    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.namespace != "kernelpool":
            return function(*args, **kwargs or {})
        name = function._opname.removesuffix("_into")
        op = op_named(next(op for op, kind in problem_types().items() if kind.function == name))
        count = len(args) - len(op.options)
        tensors = (*args[:count], *[None] * (len(op.tensors) - count))
        raise _Intercepted(op, Call(tensors, hashable(args[count:])))


def explain(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Explanation:
    """What `function(*args, **kwargs)` would run, and why no other kernel would. Nothing is built."""
    op, call = intercept(function, *args, **kwargs) or (None, None)
    if not (op and call):
        raise TypeError(f"function must be one of kernelpool's ops, not {function!r}")
    settings = local.settings
    target = settings.device_for(call.tensors[0].device).target
    while not isinstance(site := site_of(op, call, target), Site):
        if not (inner := intercept(site, *call.flat)):
            return Explanation(target, None, None, "torch alone serves it", {})
        op, call = inner
    choice = next(choices(site, settings))
    others = {
        kernel.name: why_not(kernel, site, settings) or "accepts the call, and is not the one preferred"
        for kernel in competitors(site)
        if kernel.name != choice.kernel.name
    }
    present = {name.partition(":")[0] for name in (*others, choice.kernel.name)}
    for family in catalogue.families(op.name):
        if f"{op.name}.{family}" not in present:
            runs = catalogue.runs_on(op.name, family, target)
            others[f"{op.name}.{family}"] = (
                "has no kernel for it" if runs else f"does not run on {target.arch}"
            )
    return Explanation(target, site.problem, choice.kernel.name, choice.reason, others)


def intercept(function: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Op, Call] | None:
    """The first call of an op that the function makes."""
    try:
        with torch.no_grad(), _Interceptor():
            function(*args, **kwargs)
    except _Intercepted as intercepted:
        op, call = intercepted.args
        return op, call
    return None
