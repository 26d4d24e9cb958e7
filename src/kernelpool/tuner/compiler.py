"""Builds manifests on every core, each distinct binary once."""

import functools
import os
import queue
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

from kernelpool.build import Built, build, cache
from kernelpool.build.built import Unit, link, units_of
from kernelpool.build.languages import Binary
from kernelpool.errors import BuildError
from kernelpool.manifest import Manifest, Prebuilt
from kernelpool.tuner.worker import Worker, WorkerLost

TIME_LIMIT_SECONDS = 600


class Compiler:
    def __init__(self, jobs: int | None = None) -> None:
        self._workers = [Worker() for _ in range(jobs or len(os.sched_getaffinity(0)))]
        self._threads = ThreadPoolExecutor(len(self._workers))
        self._idle: queue.LifoQueue[Worker] = queue.LifoQueue()
        for worker in self._workers:
            self._idle.put(worker)
        self._last_archs: dict[Worker, str] = {}
        self._binaries: dict[str, Future[Binary]] = {}
        self._builds: dict[tuple[str, str], Callable[[], Built]] = {}

    def submit(self, manifest: Manifest, arch: str) -> Callable[[], Built]:
        """Start the build. The result waits for it, and raises what `build` would."""
        if isinstance(manifest, Prebuilt):
            return functools.partial(build, manifest, arch)
        if (manifest.name, arch) not in self._builds:
            units = units_of(manifest, arch)
            for unit in units:
                if unit.key not in self._binaries:
                    self._binaries[unit.key] = self._threads.submit(self._binary, unit)
            self._builds[manifest.name, arch] = functools.cache(
                lambda: link(manifest, units, [self._binaries[unit.key].result() for unit in units])
            )
        return self._builds[manifest.name, arch]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._threads.shutdown(cancel_futures=True)
        for worker in self._workers:
            worker.close()

    def _binary(self, unit: Unit) -> Binary:
        if binary := cache.lookup(unit.key):
            return binary
        worker = self._idle.get()
        try:
            # Triton 3.6 keeps the fp8 conversions of the first AMD chip that a process compiles for.
            if self._last_archs.get(worker, unit.arch) != unit.arch:
                worker.close()
            self._last_archs[worker] = unit.arch
            compiled: Binary = worker.call(_compile, unit, seconds=TIME_LIMIT_SECONDS)
        except WorkerLost as error:
            raise BuildError(f"compiling {unit.launch.source.entry}: {error}") from None
        finally:
            self._idle.put(worker)
        cache.keep(unit.key, compiled)
        return compiled


def _compile(unit: Unit, report: object) -> Binary:
    os.setpriority(os.PRIO_PROCESS, 0, 19)  # races run at the same time, and must not wait for a core
    return unit.compile()
