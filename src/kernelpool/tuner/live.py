"""The tuner's work inside a user's call. It runs in a worker, on tensors of its own."""

import dataclasses
import functools
import threading
import warnings
from collections.abc import Sequence

from kernelpool.build import Built, digest
from kernelpool.errors import KernelpoolWarning
from kernelpool.manifest import Kernel
from kernelpool.problem import Problem
from kernelpool.runtime import packs
from kernelpool.runtime.device import Device
from kernelpool.runtime.settings import Settings, forget_plans
from kernelpool.store import winners
from kernelpool.store.database import StoreError
from kernelpool.store.winners import Winner
from kernelpool.tuner import proof, session
from kernelpool.tuner.entry import Entry, Rules
from kernelpool.tuner.gate import WrongResult
from kernelpool.tuner.racer import LocalRacer

_lock = threading.Lock()
_racer = functools.cache(LocalRacer)
_distrusted: set[Winner] = set()
_proven: set[object] = set()


def tune(problems: Sequence[Problem], device: Device, settings: Settings) -> None:
    rules = Rules(atomics=settings.atomics)
    with _lock:
        problems = [problem for problem in problems if not packs.has_winner(problem, device.target)]
        if not (problems := [p for p in problems if not Entry(p, device.target, rules).is_settled]):
            return
        device.synchronize()  # the user's queued work would disturb the timings
        results = list(session.tune(problems, [_racer(device)], rules, save=_save, as_listed=False))
    for result in results:
        if not result.winner:
            warnings.warn(f"{result.problem} was not tuned: {result.status}", KernelpoolWarning, stacklevel=1)
    forget_plans()


def recheck(winner: Winner, kernel: Kernel, built: Built, device: Device) -> bool:
    """Put a winner's new binary through the gate, and record its hash if it passes."""
    with _lock:
        if winner in _distrusted:
            return False
        [trial] = proof.on_racer(winner.problem, {kernel.name: (kernel, built)}, _racer(device)).values()
        if trial.verdict == "passed":
            _save(dataclasses.replace(winner, binary=built.binary_hash))
            return True
        _distrusted.add(winner)
    message = f"{kernel.name} compiles to a new binary, which is not used ({trial.verdict}: {trial.detail})"
    warnings.warn(message, KernelpoolWarning, stacklevel=1)
    return False


def prove(kernel: Kernel, built: Built | None, problem: Problem, device: Device) -> None:
    """Raises WrongResult unless a foreign kernel, about to serve without having won, passes the gate."""
    key, entrants = (digest(kernel), problem, device.target), {kernel.name: (kernel, built)}
    if key in _proven:
        return
    if device.is_emulated:
        [trial] = proof.on_emulator(problem, entrants, device).values()
    else:
        with _lock:
            [trial] = proof.on_racer(problem, entrants, _racer(device)).values()
    if trial.verdict != "passed":
        raise WrongResult(
            f"{kernel.name} does not pass the gate on {problem} ({trial.verdict}): {trial.detail}"
        )
    _proven.add(key)


def _save(winner: Winner) -> None:
    try:
        winners.record([winner])
    except StoreError as error:
        winners.keep_in_memory(winner)
        warnings.warn(f"{error}; winners are kept for this process only", KernelpoolWarning, stacklevel=1)
