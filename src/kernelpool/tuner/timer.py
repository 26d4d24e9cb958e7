"""Times calls as production makes them: in a graph, on random inputs that are not in the cache."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from kernelpool.problem import Problem
from kernelpool.runtime.device import Device
from kernelpool.runtime.op import Call
from kernelpool.runtime.site import alignment, span
from kernelpool.tuner.guarded import bits

ROTATED_BYTES = 150_000_000
_MOST_ROTATED_BYTES = 2_000_000_000
Sample = Callable[[], float]  # measures once more, and gives the microseconds of one call


class Timer:
    """Copies of one call's inputs, enough to rotate through more than the last-level cache."""

    def __init__(self, problem: Problem, call: Call, device: Device, sample_us: float) -> None:
        self.device = device
        # Only the number of calls in a sample depends on this guess at the fastest GPU's time.
        guess_us = 2 + max(problem.traffic / 3e6, problem.flops / 1e9)
        self._count = max(2, round(sample_us / guess_us)) if device.is_gpu else 1
        held = max(sum(span(tensor) for tensor in call.tensors if tensor is not None), 1)
        least = math.ceil(_rotated_bytes(device) / min(problem.traffic, held))
        copies = min(self._count, max(least, _spare_bytes(device) // held))
        columns = [[None] * copies if tensor is None else _copies(tensor, copies) for tensor in call.tensors]
        self.calls = [Call(tensors, call.options) for tensors in zip(*columns, strict=True)]

    def in_graph(self, functions: Sequence[Callable[[], Any]]) -> Sample:
        """`functions` has one entry for each of `calls`. On the CPU this is `eagerly`."""
        if not self.device.is_gpu:
            return self.eagerly(functions)
        graph, (stream, pool, evictor) = torch.cuda.CUDAGraph(), _fixtures(self.device)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            functions[0]()  # libraries set themselves up on a stream's first call
            with _capturing(graph, pool.pool()):
                self._run(functions)
        torch.cuda.synchronize()
        graph.replay()  # the first replay also uploads the graph
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

        def sample() -> float:
            evictor.max()  # a read leaves no dirty lines, and keeps the GPU busy while the replay is queued
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            return float(1000 * start.elapsed_time(end) / self._count)

        return sample

    def eagerly(self, functions: Sequence[Callable[[], Any]]) -> Sample:
        """The time by the host's clock, which includes the cost of making each call."""
        self._run(functions)

        def sample() -> float:
            self.device.synchronize()
            start = time.perf_counter()
            self._run(functions)
            self.device.synchronize()
            return 1e6 * (time.perf_counter() - start) / self._count

        return sample

    def _run(self, functions: Sequence[Callable[[], Any]]) -> None:
        for index in range(self._count):
            functions[index % len(functions)]()


@contextlib.contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, pool: Any = None) -> Iterator[None]:
    """`torch.cuda.graph` also empties the allocator's cache, which costs more than a measurement."""
    graph.capture_begin(pool)
    try:
        yield
    finally:
        graph.capture_end()


@functools.cache
def _fixtures(device: Device) -> tuple[torch.cuda.Stream, torch.cuda.CUDAGraph, Tensor]:
    """The stream to capture on, a graph that keeps the graphs' pool alive, and a tensor to flush with."""
    stream, keeper = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    evictor = torch.zeros(_rotated_bytes(device) // 4, dtype=torch.int32, device=device.place)
    with torch.cuda.stream(stream), _capturing(keeper):
        evictor[:1].clone()
    return stream, keeper, evictor


def _rotated_bytes(device: Device) -> int:
    # Instinct cards have a 256 MB cache behind L2.
    return 4 * ROTATED_BYTES if device.target.vendor == "amd" else ROTATED_BYTES


def _spare_bytes(device: Device) -> int:
    """Room for more copies. Loads marked evict-first leave other lines in L2 through a short rotation."""
    if not device.is_gpu:
        return 0
    return min(_MOST_ROTATED_BYTES, (torch.cuda.mem_get_info()[0] + _cached_bytes()) // 8)


def _cached_bytes() -> int:
    return torch.cuda.memory_reserved() - torch.cuda.memory_allocated()


def _copies(tensor: Tensor, count: int) -> list[Tensor]:
    """The tensor, and copies with its strides and alignment."""
    length, offset = span(tensor) // tensor.itemsize, alignment(tensor) % 16 // tensor.itemsize
    pitch = length + offset + -(length + offset) % 512
    rows = bits(tensor).new_empty((count - 1, pitch))
    rows[:, offset : offset + length] = bits(tensor).as_strided((length,), (1,))
    stacked = rows.view(tensor.dtype).as_strided(
        (count - 1, *tensor.shape), (pitch, *tensor.stride()), offset
    )
    return [tensor, *stacked.unbind()]
