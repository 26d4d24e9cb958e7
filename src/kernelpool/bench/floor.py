"""The least time a problem can take, from rates measured on the device itself."""

import functools
import statistics
from collections.abc import Callable

import torch

from kernelpool.kernels import HAS_FP8_UNIT
from kernelpool.kernels.common.describe import holds_on
from kernelpool.problem import Problem
from kernelpool.runtime.device import Device
from kernelpool.runtime.op import TORCH_DTYPES

_COPIED_BYTES = 1 << 30
_SIDE = 4096


def floor_us(problem: Problem, device: Device) -> float | None:
    if not device.is_gpu:
        return None
    return max(problem.traffic / bytes_per_us(device), problem.flops / flops_per_us(device, problem.unit))


@functools.cache
def bytes_per_us(device: Device) -> float:
    """Of a large copy, counting what is read and what is written."""
    source = torch.rand(_COPIED_BYTES // 4, device=device.place)
    copy = torch.empty_like(source)
    return 2 * _COPIED_BYTES / _median_us(lambda: copy.copy_(source))


@functools.cache
def flops_per_us(device: Device, unit: str) -> float:
    """Of a large product through the vendor's library."""
    a, b = torch.randn(2, _SIDE, _SIDE, device=device.place)
    if unit == "fp8" and not holds_on(device.target, HAS_FP8_UNIT[device.target.fp8]):
        unit = "bf16"
    a, b = (side.to(TORCH_DTYPES[device.target.fp8 if unit == "fp8" else unit]) for side in (a, b))
    one = torch.ones((), device=device.place)
    scaled = functools.partial(torch._scaled_mm, scale_a=one, scale_b=one, out_dtype=torch.bfloat16)
    multiply = scaled if unit == "fp8" else torch.mm
    return 2 * _SIDE**3 / _median_us(lambda: multiply(a, b.T))


def _median_us(work: Callable[[], object]) -> float:
    work()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(8)]
    for event in events:
        work()
        event.record()
    events[-1].synchronize()
    return 1000 * statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:]))
