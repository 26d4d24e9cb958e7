"""Racers on a Ray cluster. A job carries its binaries and an outcome comes back, so no disk is shared."""

import contextlib
import logging
import queue
import socket
import sys
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from kernelpool.build.digest import hash_of
from kernelpool.errors import KernelpoolError, KernelpoolWarning
from kernelpool.runtime.device import best_devices
from kernelpool.target import Target
from kernelpool.tuner.race import Job, Outcome
from kernelpool.tuner.racer import TIME_LIMIT_SECONDS, LocalRacer, Racer

try:
    import ray
    from ray.exceptions import RayError
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
except ImportError:
    raise KernelpoolError("--ray needs Ray: pip install 'kernelpool[ray]'") from None

START_SECONDS = 120  # a GPU that another job still holds by then is done without
_RESTARTS = 3


class _Host:
    """The actor on one GPU. Candidates run in its worker processes, as they do locally."""

    def __init__(self, time_limit: float) -> None:
        self._racer = LocalRacer(best_devices()[0], time_limit)

    def identity(self) -> tuple[Target, str]:
        return self._racer.target, _source_hash()

    def race(self, job: Job) -> Outcome:
        return self._racer.race(job)


class _Team:
    """A target's hosts, as one racer that takes as many jobs at once. A lost host's job goes to another."""

    def __init__(self, target: Target, hosts: list[Any]) -> None:
        self.target, self._hosts, self._lock = target, hosts, threading.Lock()
        self._idle: queue.SimpleQueue[Any] = queue.SimpleQueue()
        for host in hosts:
            self._idle.put(host)

    def race(self, job: Job) -> Outcome:
        while (host := self._idle.get()) is not None:
            try:
                outcome: Outcome = ray.get(host.race.remote(job))
            except RayError as error:
                _warn(f"a Ray worker with {self.target} was lost", error)
                self._dismiss(host)
            else:
                self._idle.put(host)
                return outcome
        self._idle.put(None)
        return Outcome(problem_fault=f"every Ray worker with {self.target} was lost")

    def close(self) -> None:
        for host in list(self._hosts):
            self._dismiss(host)

    def _dismiss(self, host: Any) -> None:
        ray.kill(host)
        with self._lock:
            self._hosts = [other for other in self._hosts if other is not host]
            if not self._hosts:
                self._idle.put(None)  # wakes each waiting job in turn


@contextlib.contextmanager
def ray_racers(
    address: str, most: int | None = None, time_limit: float = TIME_LIMIT_SECONDS
) -> Iterator[list[Racer]]:
    """A racer for each GPU of a running cluster, or for each node of one that has no GPU."""
    if address in ("", "local"):
        raise KernelpoolError("--ray takes the address of a running cluster, such as 10.0.0.1:6379 or auto")
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))  # Ray prints its news among our data
        try:
            _require_listener(address)
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except (OSError, ValueError, RuntimeError, RayError) as error:
            raise KernelpoolError(f"cannot join the Ray cluster at {address}: {error}") from None
        stack.callback(ray.shutdown)
        racers: list[Racer] = []
        for target, hosts in _by_target(_start_hosts(most, time_limit)).items():
            racers += [stack.enter_context(contextlib.closing(_Team(target, hosts)))] * len(hosts)
        if not racers:
            raise KernelpoolError(f"no worker of the Ray cluster at {address} could start")
        yield racers


def _require_listener(address: str) -> None:
    """Ray itself would go on trying a mistyped address for many minutes."""
    parts = urlsplit(address if "//" in address else f"//{address}")
    if parts.port:
        socket.create_connection((parts.hostname, parts.port), timeout=10).close()


def _start_hosts(most: int | None, time_limit: float) -> list[Any]:
    nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    seats = [(node, 1, 0) for node, has in nodes.items() for _ in range(int(has.get("GPU", 0)))]
    seats = seats or [(node, 0, has["CPU"]) for node, has in nodes.items() if has.get("CPU")]
    host: Any = ray.remote(max_restarts=_RESTARTS, max_task_retries=_RESTARTS)(_Host)
    return [
        host.options(
            num_gpus=gpus, num_cpus=cpus, scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)
        ).remote(time_limit)
        for node, gpus, cpus in seats[:most]
    ]


def _by_target(hosts: list[Any]) -> dict[Target, list[Any]]:
    answers, ours = [host.identity.remote() for host in hosts], _source_hash()
    if answers:
        ray.wait(answers, num_returns=len(answers), timeout=START_SECONDS)
    teams: dict[Target, list[Any]] = {}
    for host, answer in zip(hosts, answers, strict=True):
        try:
            target, theirs = ray.get(answer, timeout=0)
            if theirs != ours:  # its gate or its vendor calls could differ from what the winner's record says
                raise KernelpoolError("its node has another version of kernelpool")
            teams.setdefault(target, []).append(host)
        except (RayError, KernelpoolError) as error:
            _warn("a Ray worker is not used", error)
            ray.kill(host)
    return teams


def _source_hash() -> str:
    package = Path(__file__).parents[1]
    return hash_of([path.read_text(encoding="utf-8") for path in sorted(package.rglob("*.py"))])


def _warn(what: str, error: Exception) -> None:
    cause = str(error).strip().rpartition("\n")[2]
    warnings.warn(f"{what}: {cause}", KernelpoolWarning, stacklevel=1)
