"""Whether stored winners still deserve their place."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kernelpool.runtime.choose import staleness
from kernelpool.store.winners import Winner
from kernelpool.tuner import session
from kernelpool.tuner.entry import Result, Rules
from kernelpool.tuner.racer import Racer


@dataclass(frozen=True)
class Finding:
    winner: Winner
    state: str
    is_flagged: bool = True
    us: float | None = None
    default_us: float | None = None


def audit(stored: Sequence[Winner], racers: Sequence[Racer]) -> Iterator[Finding]:
    """A finding for each winner, in any order. Those of the racers' targets are gated and timed again."""
    targets, to_race = {racer.target for racer in racers}, {}
    why_stale = functools.cache(staleness)  # many winners share a kernel
    for winner in stored:
        if cause := why_stale(winner.kernel, winner.digest):
            yield Finding(winner, cause)
        elif winner.target in targets:
            to_race[winner.problem, winner.target] = winner
        else:
            yield Finding(winner, "sound, not timed", is_flagged=False)
    # With no challenger admitted, the race is between the stored winner and the default.
    for result in session.run(to_race, racers, Rules(retune=True, atomics=True, only=())):
        yield _finding(to_race[result.problem, result.target], result)


def _finding(winner: Winner, result: Result) -> Finding:
    if result.incumbent != winner.kernel:
        return Finding(winner, "the kernel no longer accepts the problem")
    trial = result.trials.get(winner.kernel)
    if trial and trial.verdict in ("wrong", "failed"):
        return Finding(winner, f"{trial.verdict}: {trial.detail}".partition("\n")[0])
    if not (trial and result.winner):
        return Finding(winner, result.status, is_flagged=False)
    has_lost = result.winner.kernel != winner.kernel
    state = "no longer wins" if has_lost else "sound"
    return Finding(winner, state, has_lost, trial.us, result.winner.default_us or None)
