"""How `tune` shows its results."""

import collections
import dataclasses
import statistics
from typing import TYPE_CHECKING, Any

from kernelpool.cli._output import note, print_json, print_table

if TYPE_CHECKING:
    from kernelpool.tuner.entry import Result


def print_results(results: list["Result"], seconds: float, *, compare: bool, as_json: bool) -> None:
    rows = [_row(result) | (_comparison(result) if compare else {}) for result in results]
    if as_json:
        trials = ({name: dataclasses.asdict(t) for name, t in result.trials.items()} for result in results)
        return print_json([{**row, "trials": found} for row, found in zip(rows, trials, strict=True)])
    targets = list(dict.fromkeys(row["target"] for row in rows))
    times = ["before_us", "us", "improvement_pct"] if compare else ["default", "default_us", "us", "speed_up"]
    columns = [*["target"] * (len(targets) > 1), "op", "sizes", *times, "winner"]
    for row in rows:
        row["default"] = (row["default"] or "-").partition(":")[0]  # its family
        row["winner"] = row["winner"] or row["status"]
    print_table(columns, ([row[column] for column in columns] for row in rows))
    faults = {name: (r.problem, t) for r in results for name, t in r.trials.items() if t.verdict != "passed"}
    for name, (problem, trial) in faults.items():
        note(f"{name} on {problem}: {trial.verdict}: {trial.detail}".partition("\n")[0])
    counts = collections.Counter(row["status"] for row in rows)
    tally = ", ".join(f"{count} {status}" for status, count in counts.items())
    summary = f"{tally} on {', '.join(targets)} in {seconds:.1f} s"
    if gains := [row["speed_up"] for row in rows if row["speed_up"]]:
        summary += f"; {statistics.geometric_mean(gains):.2f}x the default on geometric mean"
    print(summary)


def _row(result: "Result") -> dict[str, Any]:
    winner = result.winner
    default_us = (winner.default_us or None) if winner else None
    return {
        "target": str(result.target),
        "op": result.problem.op,
        "sizes": result.problem.sizes,
        "status": result.status,
        "default": result.default or None,
        "default_us": default_us,
        "us": winner and winner.us,
        "speed_up": default_us / winner.us if winner and default_us and winner.us else None,
        "winner": winner and winner.kernel,
    }


def _comparison(result: "Result") -> dict[str, Any]:
    """Against whatever served the problem until now, timed in the same race."""
    trial = result.trials.get(result.incumbent)
    before, after = trial.us if trial else None, result.winner.us if result.winner else None
    return {"before_us": before, "improvement_pct": 100 * (1 - after / before) if before and after else None}
