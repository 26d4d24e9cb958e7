"""One problem's race, as a worker process runs it: the gate, a heat for all, and two finals."""

import functools
import math
import pickle
import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Literal

import torch

from kernelpool.problem import Problem
from kernelpool.runtime.device import Device, device_at
from kernelpool.runtime.plan import Plan, plan_of, run_plan
from kernelpool.tuner.gate import Gate, WrongResult
from kernelpool.tuner.timer import Sample, Timer

MARGIN = 0.03
_SAMPLE_US = 400
_HOPELESS = 1.3  # times the best so far: one sample is enough to drop it
_FINALISTS = 3
_FINAL_SAMPLES = 7

Verdict = Literal["passed", "wrong", "failed", "not measured"]
Report = Callable[[str], None]  # names the kernel that is about to run, or "" for none


@dataclass(frozen=True)
class Trial:
    verdict: Verdict
    us: float | None = None
    detail: str = ""


@dataclass(frozen=True)
class Job:
    problem: Problem
    # By name, a pickle of (kernel, built), so that one which cannot be loaded fails alone.
    entrants: dict[str, bytes]
    incumbent: str = ""
    default: str = ""
    margin: float = MARGIN
    is_timed: bool = True


@dataclass
class Outcome:
    trials: dict[str, Trial] = field(default_factory=dict)
    winner: str | None = None
    finals: list[dict[str, float]] = field(default_factory=list)
    problem_fault: str = ""  # why no kernel could be tried


def race(job: Job, place: torch.device, report: Report) -> Outcome:
    device = enter(place)
    gate, outcome = Gate(job.problem, device), Outcome()
    timer = Timer(job.problem, gate.call, device, _SAMPLE_US) if job.is_timed else None
    plans: dict[str, Plan] = {}
    best = math.inf
    for name, payload in job.entrants.items():
        report(name)
        try:
            kernel, built = pickle.loads(payload)
            gate.check(kernel, built)
            plans[name] = plan_of(kernel, built, gate.site, device)
            us = _heat(_sampler(timer, plans[name]), best) if timer else None
            outcome.trials[name], best = Trial("passed", us), min(best, us or best)
        except WrongResult as error:
            outcome.trials[name] = Trial("wrong", detail=str(error))
        except (torch.OutOfMemoryError, MemoryError):
            outcome.trials[name] = Trial("not measured", detail="out of memory")
        except Exception as error:  # a candidate is any code at all
            device.synchronize()  # raises after a fault, which only a new process recovers from
            outcome.trials[name] = Trial("failed", detail=f"{type(error).__name__}: {error}")
    times = {name: trial.us for name, trial in outcome.trials.items() if trial.us}
    if times:
        near = [name for name in sorted(times, key=times.__getitem__) if times[name] < best * _HOPELESS]
        finalists = [name for name in times if name in (*near[:_FINALISTS], job.incumbent, job.default)]
        for _ in range(2):
            report("")
            del timer
            timer = Timer(job.problem, gate.call, device, 2 * _SAMPLE_US)
            outcome.finals.append(_final(timer, {name: plans[name] for name in finalists}, report))
        for name in finalists:
            outcome.trials[name] = Trial("passed", statistics.mean(final[name] for final in outcome.finals))
        outcome.winner = decide(outcome.finals, job.incumbent, job.margin)
    return outcome


def decide(finals: list[dict[str, float]], incumbent: str, margin: float = MARGIN) -> str:
    """The fastest of those that beat the incumbent by the margin in every final, or else the incumbent."""
    names: Iterable[str] = finals[0]
    if incumbent in finals[0]:
        names = [name for name in names if all(f[name] <= f[incumbent] * (1 - margin) for f in finals)]
    return min(names, key=lambda name: sum(final[name] for final in finals), default=incumbent)


def enter(place: torch.device) -> Device:
    if place.type == "cuda":
        torch.cuda.set_device(place)
        torch.cuda.synchronize()
    torch.set_grad_enabled(False)
    return device_at(place)


def interleaved(samplers: dict[str, Sample], report: Report = lambda name: None) -> dict[str, float]:
    """Medians of samples taken in turn, so that drift in clocks and heat falls on all alike."""
    samples: dict[str, list[float]] = {name: [] for name in samplers}
    for turn in range(_FINAL_SAMPLES):
        for name in list(samplers)[:: -1 if turn % 2 else 1]:
            report(name)
            samples[name].append(samplers[name]())
    return {name: statistics.median(values) for name, values in samples.items()}


def _sampler(timer: Timer, plan: Plan) -> Sample:
    return timer.in_graph([functools.partial(run_plan, plan, call) for call in timer.calls])


def _heat(sample: Sample, best: float) -> float:
    first = sample()
    return first if first > 2 * _HOPELESS * best else statistics.median([first, sample(), sample()])


def _final(timer: Timer, plans: dict[str, Plan], report: Report) -> dict[str, float]:
    samplers = {}
    for name, plan in plans.items():
        report(name)
        samplers[name] = _sampler(timer, plan)
    return interleaved(samplers, report)
