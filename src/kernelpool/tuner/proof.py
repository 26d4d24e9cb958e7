"""A few named kernels through the gate, on any device, with nothing recorded."""

from collections.abc import Mapping

import cloudpickle

from kernelpool.build import Built
from kernelpool.errors import KernelpoolError
from kernelpool.manifest import Kernel
from kernelpool.problem import Problem
from kernelpool.runtime.device import Device
from kernelpool.tuner.gate import Gate, WrongResult
from kernelpool.tuner.race import Job, Trial
from kernelpool.tuner.racer import Racer

Entrants = Mapping[str, tuple[Kernel, Built | None]]


def pickled(entrants: Entrants) -> dict[str, bytes]:
    return {name: cloudpickle.dumps(entrant) for name, entrant in entrants.items()}


def on_racer(problem: Problem, entrants: Entrants, racer: Racer) -> dict[str, Trial]:
    outcome = racer.race(Job(problem, pickled(entrants), is_timed=False))
    return {
        name: outcome.trials.get(name, Trial("not measured", detail=outcome.problem_fault))
        for name in entrants
    }


def on_emulator(problem: Problem, entrants: Entrants, device: Device) -> dict[str, Trial]:
    """In this process, since an emulated kernel can neither crash it nor hang."""
    gate, trials = Gate(problem, device), {}
    for name, (kernel, built) in entrants.items():
        try:
            gate.check(kernel, built)
            trials[name] = Trial("passed")
        except KernelpoolError as error:
            trials[name] = Trial("wrong" if isinstance(error, WrongResult) else "failed", detail=str(error))
    return trials
