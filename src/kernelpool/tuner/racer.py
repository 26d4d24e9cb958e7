"""A device that runs races, and survives the kernels it is given."""

import contextlib
import dataclasses
import fcntl
import os
from collections.abc import Iterator
from typing import Protocol

import torch

from kernelpool.home import home
from kernelpool.runtime.device import Device, best_devices
from kernelpool.target import Target
from kernelpool.tuner import race
from kernelpool.tuner.race import Job, Outcome, Trial
from kernelpool.tuner.worker import Worker, WorkerLost, start_nursery

TIME_LIMIT_SECONDS = 60.0  # for one candidate's gate and heat


class Racer(Protocol):
    @property
    def target(self) -> Target: ...

    def race(self, job: Job) -> Outcome: ...

    def close(self) -> None: ...


class LocalRacer:
    def __init__(self, device: Device, time_limit: float = TIME_LIMIT_SECONDS) -> None:
        self.device, self.target, self._time_limit = device, device.target, time_limit
        self._worker = Worker()
        start_nursery()

    def race(self, job: Job) -> Outcome:
        lost: dict[str, Trial] = {}
        may_retry = True  # once, for a worker that was killed while no candidate ran
        while True:
            left = {name: payload for name, payload in job.entrants.items() if name not in lost}
            try:
                self._worker.call(_start_device, self.device.place, seconds=TIME_LIMIT_SECONDS)
                with exclusive(self.device):
                    rest = dataclasses.replace(job, entrants=left)
                    outcome: Outcome = self._worker.call(
                        race.race, rest, self.device.place, seconds=self._time_limit
                    )
                outcome.trials |= lost
                return outcome
            except WorkerLost as error:
                cause = str(error).partition("\n")[0]
                if error.stage not in left:
                    if not (may_retry and cause == "crashed"):
                        return Outcome(lost, problem_fault=cause)
                    may_retry = False
                    continue
                lost[error.stage] = Trial(
                    "not measured" if "OutOfMemory" in cause else "failed", detail=cause
                )

    def close(self) -> None:
        self._worker.close()


@contextlib.contextmanager
def local_racers(most: int | None = None, time_limit: float = TIME_LIMIT_SECONDS) -> Iterator[list[Racer]]:
    """A racer for each visible GPU, or else for the CPU."""
    with contextlib.ExitStack() as stack:
        racers = (LocalRacer(device, time_limit) for device in best_devices()[:most])
        yield [stack.enter_context(contextlib.closing(racer)) for racer in racers]


@contextlib.contextmanager
def exclusive(device: Device) -> Iterator[None]:
    """Processes that share a store take turns on a GPU, so that none times another's work."""
    with contextlib.ExitStack() as stack:
        if device.is_gpu:
            with contextlib.suppress(OSError):  # a read-only home
                home().mkdir(parents=True, exist_ok=True)
                path = home() / f"{torch.cuda.get_device_properties(device.place).uuid}.lock"
                descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def _start_device(place: torch.device, report: race.Report) -> None:
    race.enter(place)
