"""Tunes a list of problems on a set of devices, compiling ahead while earlier problems race."""

import contextlib
import math
import queue
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, as_completed, wait

from kernelpool.problem import Problem
from kernelpool.store import winners
from kernelpool.store.winners import Winner
from kernelpool.target import Target
from kernelpool.tuner.compiler import Compiler
from kernelpool.tuner.entry import Entry, Result, Rules
from kernelpool.tuner.racer import Racer

_LOOK_AHEAD = 32  # problems whose builds may be under way before their race starts


def work_of(
    problems: Iterable[Problem], racers: Sequence[Racer], as_listed: bool = True
) -> list[tuple[Problem, Target]]:
    """Each distinct problem on each distinct target. A listed problem takes the target's own fp8 flavour."""
    targets = dict.fromkeys(racer.target for racer in racers)
    pairs = ((problem.native(t) if as_listed else problem, t) for problem in problems for t in targets)
    return list(dict.fromkeys(pairs))


def tune(
    problems: Iterable[Problem],
    racers: Sequence[Racer],
    rules: Rules | None = None,
    *,
    budget_seconds: float = math.inf,
    jobs: int | None = None,
    as_listed: bool = True,
    save: Callable[[Winner], None] = lambda winner: winners.record([winner]),
) -> Iterator[Result]:
    """A result for each of `work_of`, as it comes. Each winner is saved at once, so a killed run resumes."""

    def save_winner(result: Result) -> None:
        if result.winner:
            save(result.winner)

    work = work_of(problems, racers, as_listed)
    return run(work, racers, rules, budget_seconds=budget_seconds, jobs=jobs, save=save_winner)


def run(
    work: Iterable[tuple[Problem, Target]],
    racers: Sequence[Racer],
    rules: Rules | None = None,
    *,
    budget_seconds: float = math.inf,
    jobs: int | None = None,
    save: Callable[[Result], None] = lambda result: None,
) -> Iterator[Result]:
    """Race each problem on its target. `save` is given each race's result the moment that it ends."""
    deadline = time.monotonic() + budget_seconds
    idle: dict[Target, queue.SimpleQueue[Racer]] = {racer.target: queue.SimpleQueue() for racer in racers}
    for racer in racers:
        idle[racer.target].put(racer)

    def race(entry: Entry) -> Result:
        if time.monotonic() > deadline:
            return Result(entry.target, entry.problem, "out of time")
        job, racer = entry.job(), idle[entry.target].get()
        try:
            result = entry.result(racer.race(job))
        finally:
            idle[entry.target].put(racer)
        save(result)
        return result

    with contextlib.ExitStack() as stack:
        compiler = stack.enter_context(Compiler(jobs))
        threads = {target: ThreadPoolExecutor(free.qsize()) for target, free in idle.items()}
        for pool in threads.values():
            stack.callback(pool.shutdown, cancel_futures=True)
        pending: set[Future[Result]] = set()
        for problem, target in work:
            if time.monotonic() > deadline:
                yield Result(target, problem, "out of time")
            elif (entry := Entry(problem, target, rules or Rules())).is_settled:
                yield Result(target, problem, "already tuned", entry.stored)
            else:
                entry.start_builds(compiler)
                pending.add(threads[target].submit(race, entry))
            is_full = len(pending) >= _LOOK_AHEAD + len(racers)
            done, pending = wait(pending, None if is_full else 0, FIRST_COMPLETED)
            yield from (future.result() for future in done)
        yield from (future.result() for future in as_completed(pending))
