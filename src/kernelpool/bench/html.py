"""Measurements as one page that needs no other file and runs no script."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2
import torch

from kernelpool.bench.floor import bytes_per_us, flops_per_us
from kernelpool.bench.measure import Measurement
from kernelpool.files import write_atomically
from kernelpool.runtime.device import Device
from kernelpool.target import Target

_PLOT_X, _PLOT_Y = (70, 940), (430, 20)  # where the roofline's axes start and end, in pixels


@dataclass(frozen=True)
class Roofs:
    bytes_per_us: float
    flops_per_us: Mapping[str, float]  # by arithmetic unit


@dataclass(frozen=True)
class _LogAxis:
    low: int  # powers of ten
    high: int
    pixels: tuple[int, int]

    @classmethod
    def over(cls, values: Iterable[float], pixels: tuple[int, int]) -> "_LogAxis":
        powers = [math.log10(value) for value in values] or [0]
        return cls(math.floor(min(powers) - 0.05), math.ceil(max(powers) + 0.05), pixels)

    @property
    def ticks(self) -> list[float]:
        return [10.0**power for power in range(self.low, self.high + 1)]

    def __call__(self, value: float) -> float:
        start, end = self.pixels
        return round(start + (end - start) * (math.log10(value) - self.low) / (self.high - self.low), 1)


def write_page(path: Path, measurements: Sequence[Measurement], device: Device, mode: str) -> None:
    roofs = None
    if device.is_gpu:
        units = sorted({found.problem.unit for found in measurements})
        roofs = Roofs(bytes_per_us(device), {unit: flops_per_us(device, unit) for unit in units})
    write_atomically(path, render(measurements, device.target, mode, roofs).encode())


def render(measurements: Sequence[Measurement], target: Target, mode: str, roofs: Roofs | None) -> str:
    gains = [found.speed_up for found in measurements if found.speed_up]
    widest = max([math.log(1.25), *(abs(math.log(gain)) for gain in gains)])
    points = [
        (found, found.problem.flops / found.problem.traffic) for found in measurements if found.problem.flops
    ]
    rates = [found.problem.flops / us for found, _ in points for us in (found.us, *found.peers.values())]
    peaks = list(roofs.flops_per_us.values()) if roofs else []
    ridges = [peak / roofs.bytes_per_us for peak in peaks] if roofs else []
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    return pages.get_template("page.html").render(
        target=target,
        mode=mode,
        torch_version=torch.__version__,
        measurements=measurements,
        gains=gains,
        mean=gains and statistics.geometric_mean(gains),
        bar_percent=lambda gain: round(50 * abs(math.log(gain)) / widest, 1),
        points=points,
        roofs=roofs,
        x=_LogAxis.over([*(intensity for _, intensity in points), *ridges], _PLOT_X),
        y=_LogAxis.over([*rates, *peaks], _PLOT_Y),
    )
