"""Run times summed up for each kernel, and two profiles side by side."""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Summary:
    kernel: str
    count: int
    total_us: float
    share: float  # of the time in all kernels
    median_us: float
    spread_us: float  # the interquartile range, which a few slow first calls do not move
    min_us: float
    max_us: float


@dataclass(frozen=True)
class Comparison:
    kernel: str
    before: Summary | None
    after: Summary | None
    speedup: float | None  # of the median
    verdict: str


def summarize(durations: Mapping[str, list[float]]) -> list[Summary]:
    """The kernel with the most time first."""
    whole, found = sum(map(sum, durations.values())) or 1.0, []
    for kernel, times in durations.items():
        low, median, high = statistics.quantiles(times, method="inclusive") if len(times) > 1 else times * 3
        total = sum(times)
        found.append(
            Summary(kernel, len(times), total, total / whole, median, high - low, min(times), max(times))
        )
    return sorted(found, key=lambda summary: -summary.total_us)


def compare(before: list[Summary], after: list[Summary]) -> list[Comparison]:
    old, new = ({summary.kernel: summary for summary in side} for side in (before, after))
    return [_compare(kernel, old.get(kernel), new.get(kernel)) for kernel in old | new]


def _compare(kernel: str, old: Summary | None, new: Summary | None) -> Comparison:
    if not (old and new):
        return Comparison(kernel, old, new, None, "only before" if old else "only after")
    if abs(old.median_us - new.median_us) <= max(old.spread_us, new.spread_us):
        verdict = "within spread"
    else:
        verdict = "faster" if new.median_us < old.median_us else "slower"
    return Comparison(kernel, old, new, old.median_us / new.median_us if new.median_us else None, verdict)
