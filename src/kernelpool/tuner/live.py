"""The tuner's work inside a user's call. It runs in a worker, on tensors of its own."""

import dataclasses
import functools
import threading
import warnings
from collections.abc import Sequence

import cloudpickle

from kernelpool.build import Built
from kernelpool.errors import KernelpoolWarning
from kernelpool.manifest import Kernel
from kernelpool.problem import Problem
from kernelpool.runtime import packs
from kernelpool.runtime.device import Device
from kernelpool.runtime.settings import Settings, forget_plans
from kernelpool.store import winners
from kernelpool.store.database import StoreError
from kernelpool.store.winners import Winner
from kernelpool.tuner import session
from kernelpool.tuner.entry import Entry, Rules
from kernelpool.tuner.race import Job, Trial
from kernelpool.tuner.racer import LocalRacer

_lock = threading.Lock()
_racer = functools.cache(LocalRacer)
_distrusted: set[Winner] = set()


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
        job = Job(winner.problem, {kernel.name: cloudpickle.dumps((kernel, built))}, is_timed=False)
        outcome = _racer(device).race(job)
        trial = outcome.trials.get(kernel.name, Trial("not measured", detail=outcome.problem_fault))
        if trial.verdict == "passed":
            _save(dataclasses.replace(winner, binary=built.binary_hash))
            return True
        _distrusted.add(winner)
    message = f"{kernel.name} compiles to a new binary, which is not used ({trial.verdict}: {trial.detail})"
    warnings.warn(message, KernelpoolWarning, stacklevel=1)
    return False


def _save(winner: Winner) -> None:
    try:
        winners.record([winner])
    except StoreError as error:
        winners.keep_in_memory(winner)
        warnings.warn(f"{error}; winners are kept for this process only", KernelpoolWarning, stacklevel=1)
