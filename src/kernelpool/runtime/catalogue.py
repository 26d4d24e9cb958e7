"""Every kernel by name: the built-in families of `kernels/`, and those that users enter."""

import dataclasses
import functools
import importlib
import inspect
import os
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import ModuleType

from kernelpool.errors import KernelpoolWarning, ManifestError
from kernelpool.home import home
from kernelpool.kernels import ANYWHERE
from kernelpool.kernels.common.describe import holds_on
from kernelpool.manifest import Kernel
from kernelpool.manifest.model import BUILT_IN
from kernelpool.problem import Problem, ProblemError, op_stem, problem_types
from kernelpool.runtime import unpacked
from kernelpool.target import Target

PATH_VARIABLE = "KERNELPOOL_PATH"
_foreign: dict[str, Kernel] = {}
# What was discovered, by where it was looked for.
_discovered: dict[tuple[str | None, Path], Mapping[str, Kernel]] = {}
_discovery_lock = threading.RLock()


def enter(kernel: Kernel) -> None:
    """Add a foreign kernel, named `op.family` or `op.family:...`, in place of any of that name."""
    if cause := clash(kernel):
        raise ManifestError(cause)
    _foreign[kernel.name] = kernel


def clash(kernel: Kernel) -> str | None:
    is_taken = kernel.is_built_in or kernel.family in families(kernel.op)
    return f"{kernel.name}: that name or origin belongs to a built-in kernel" if is_taken else None


def added_folder() -> Path:
    """`kernelpool kernel add` leaves a link here to whatever it enters."""
    return home() / "kernels"


def warn_of(faults: Iterable[str]) -> None:
    for fault in faults:
        warnings.warn(f"a kernel was left out: {fault}", KernelpoolWarning, stacklevel=3)


def foreign(op: str) -> list[Kernel]:
    where = os.environ.get(PATH_VARIABLE), added_folder()
    with _discovery_lock:
        if where not in _discovered:
            _discovered[where] = {}  # for a plug-in that calls an op as it loads
            # By name, because reading manifests needs the ops, which stand above this module.
            found = importlib.import_module("kernelpool.foreign.discovery").discover()
            _discovered[where] = found.kernels
            warn_of(found.faults)
    return [kernel for kernel in {**_discovered[where], **_foreign}.values() if kernel.op == op]


def families(op: str) -> Mapping[str, str]:
    """An op's built-in families, each with the condition on `arch` and `vendor` under which it runs."""
    found: Mapping[str, str] = _folder(op).FAMILIES
    return {**found, unpacked.FAMILY: ANYWHERE} if unpacked.layout_fields(op) else found


def default_rules(op: str) -> tuple[tuple[str, str], ...]:
    """(family, condition), in order of preference."""
    last_resort = [(unpacked.FAMILY, ANYWHERE)] if unpacked.layout_fields(op) else []
    return (*_folder(op).DEFAULTS, *last_resort)


def runs_on(op: str, family: str, target: Target) -> bool:
    return holds_on(target, families(op)[family])


def members(family: str, problem: Problem, target: Target) -> Iterator[Kernel]:
    """A built-in family's kernels that are worth racing on the problem, the best guess first."""
    if runs_on(problem.op, family, target):
        for parameters in _module(problem.op, family).space(problem, target):
            yield _built_in(problem.op, family, **parameters)


def kernels_for(problem: Problem, target: Target) -> list[Kernel]:
    """Everything that may compete on the problem, before any has been asked whether it accepts the call."""
    own = (kernel for family in families(problem.op) for kernel in members(family, problem, target))
    return list({kernel.name: kernel for kernel in (*own, *foreign(problem.op))}.values())


def find(name: str) -> Kernel:
    head, *pairs = name.split(":")
    op, _, family = head.partition(".")
    try:
        if family not in families(op):
            return {kernel.name: kernel for kernel in foreign(op)}[name]
        texts = dict(pair.split("=") for pair in pairs)
        return _built_in(op, family, **{k: int(v) if v.isdecimal() else v for k, v in texts.items()})
    except (ProblemError, LookupError, TypeError, ValueError, ArithmeticError):
        raise ManifestError(f"there is no kernel {name}") from None


def is_named(kernel: Kernel, name: str) -> bool:
    """Whether `name` is the kernel's or its family's, with or without the op in front."""
    return bool({name, f"{kernel.op}.{name}"} & {kernel.name, f"{kernel.op}.{kernel.family}"})


def ops_with(name: str) -> list[str]:
    """The ops that have the family that `name` starts with."""
    head = name.partition(":")[0]
    return [
        op
        for op in problem_types()
        if head.removeprefix(f"{op}.") in {*families(op), *(kernel.family for kernel in foreign(op))}
    ]


@functools.lru_cache(maxsize=1 << 14)
def _built_in(op: str, family: str, /, **parameters: int | str) -> Kernel:
    describe = _module(op, family).kernel
    signature = inspect.signature(describe)
    bound = signature.bind(**parameters).arguments
    given = {name: value for name, value in bound.items() if not isinstance(value, dict)} | parameters
    # In the signature's order, and without defaults, so that a kernel has one name.
    pairs = (
        f":{name}={value if isinstance(value, str) else int(value)}"
        for name, value in given.items()
        if name not in signature.parameters or value != signature.parameters[name].default
    )
    name = f"{op}.{family}{''.join(pairs)}"
    kernel: Kernel = dataclasses.replace(describe(**parameters), name=name, op=op, origin=BUILT_IN)
    return kernel


def _folder(op: str) -> ModuleType:
    return importlib.import_module(f"kernelpool.kernels.{op_stem(op)}")


def _module(op: str, family: str) -> ModuleType | unpacked.Family:
    if family == unpacked.FAMILY:
        return unpacked.Family(op)
    return importlib.import_module(f"{_folder(op).__name__}.{family}")
