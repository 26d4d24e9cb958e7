"""Times one problem through the public op and through each plain torch peer, interleaved."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch._dynamo

from kernelpool.bench.floor import floor_us
from kernelpool.dispatch import dispatcher
from kernelpool.dispatch.explain import explain
from kernelpool.errors import KernelpoolError
from kernelpool.problem import Problem
from kernelpool.runtime.device import Device
from kernelpool.runtime.op import Call, Data, as_outputs, op_named
from kernelpool.tuner.gate import mismatch
from kernelpool.tuner.race import interleaved
from kernelpool.tuner.racer import exclusive
from kernelpool.tuner.timer import Timer

_SAMPLE_US = 1500
_OURS = ""


@dataclass(frozen=True)
class Measurement:
    problem: Problem
    kernel: str
    us: float
    floor_us: float | None
    peers: dict[str, float]
    peer_failures: dict[str, str] = field(default_factory=dict)

    @property
    def best_peer(self) -> str | None:
        return min(self.peers, key=self.peers.__getitem__, default=None)

    @property
    def speed_up(self) -> float | None:
        return min(self.peers.values()) / self.us if self.peers else None


# Past its usual limits, a compiled peer would run eagerly without a word.
@torch._dynamo.config.patch(recompile_limit=1 << 16, accumulated_recompile_limit=1 << 16)
@torch.no_grad()
def measure(problem: Problem, device: Device, mode: str = "graph", *, with_peers: bool = True) -> Measurement:
    """`mode` is "graph", "eager", or "compile" for an eager call of a `torch.compile`d function."""
    op, failures = op_named(problem.op), {}
    dispatch, call = dispatcher(op), op.example(problem, Data(device.place))
    results = as_outputs(dispatch(*call))
    for name, result, expected in zip(op.outputs, results, op.reference(*call.flat), strict=True):
        if wrong := mismatch(name, result, expected):
            raise KernelpoolError(f"{problem}: {wrong}")

    def ours(*flat: Any) -> Callable[[], Any]:
        return functools.partial(dispatch, flat[: len(op.tensors)], flat[len(op.tensors) :])

    if mode == "compile":
        torch.compiler.reset()  # or each call would check the guards of every earlier problem
    with exclusive(device):
        timer = Timer(problem, call, device, _SAMPLE_US)
        sampler = timer.in_graph if mode == "graph" else timer.eagerly
        samplers = {_OURS: sampler(_prepared(ours, timer.calls, mode))}
        for name, prepare in op.peers(problem).items() if with_peers else ():
            try:
                samplers[name] = sampler(_prepared(prepare, timer.calls, mode))
            except Exception as error:  # torch refuses many shapes, in many ways
                failures[name] = f"{type(error).__name__}: {error}".partition("\n")[0]
        times, floor = interleaved(samplers), floor_us(problem, device)
    return Measurement(
        problem, explain(dispatch, *call).kernel or "", times.pop(_OURS), floor, times, failures
    )


def _prepared(
    prepare: Callable[..., Callable[[], Any]], calls: Sequence[Call], mode: str
) -> list[Callable[[], Any]]:
    functions = [prepare(*call.flat) for call in calls]
    if mode != "compile":
        return functions
    compiled = torch.compile(lambda function: function())
    return [functools.partial(compiled, function) for function in functions]
