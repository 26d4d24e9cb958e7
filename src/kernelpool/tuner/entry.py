"""Who enters a problem's race, and what is recorded of its outcome."""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import cloudpickle

from kernelpool.build import Built, digest
from kernelpool.build.digest import hash_of
from kernelpool.errors import KernelpoolError
from kernelpool.manifest import Kernel, Manifest
from kernelpool.problem import Problem
from kernelpool.runtime import catalogue
from kernelpool.runtime.choose import competitors, defaults, kernel_of, why_not
from kernelpool.runtime.settings import Settings
from kernelpool.runtime.site import example_site
from kernelpool.store import winners
from kernelpool.store.winners import Winner
from kernelpool.target import Target
from kernelpool.tuner.compiler import Compiler
from kernelpool.tuner.race import MARGIN, Job, Outcome, Trial


@dataclass(frozen=True)
class Rules:
    retune: bool = False  # race again where a winner is already stored
    margin: float = MARGIN
    atomics: bool = False
    only: Sequence[str] | None = None  # the families or kernels that may challenge; None for all


@dataclass(frozen=True)
class Result:
    target: Target
    problem: Problem
    status: str  # "tuned", "already tuned", or why there is no new winner
    winner: Winner | None = None
    default: str = ""
    incumbent: str = ""
    trials: dict[str, Trial] = field(default_factory=dict)


class Entry:
    def __init__(self, problem: Problem, target: Target, rules: Rules) -> None:
        self.problem, self.target, self.rules = problem, target, rules
        self._site, self._settings = example_site(problem, target), Settings(atomics=rules.atomics)
        rivals = sorted(digest(kernel) for kernel in catalogue.foreign(problem.op) if self._accepts(kernel))
        self._rivals = hash_of(rivals)[:16] if rivals else ""
        stored = winners.lookup(target, problem)
        kernel = kernel_of(stored, self._site) if stored else None
        self.stored = stored if kernel and self._accepts(kernel) else None
        self.is_settled = bool(self.stored and self._rivals in ("", self.stored.rivals) and not rules.retune)
        self._kernels: dict[str, Kernel] = {}
        self._builds: dict[str, Callable[[], Built]] = {}
        self._unbuilt: dict[str, Trial] = {}
        self._default = self._incumbent = ""

    def start_builds(self, compiler: Compiler) -> None:
        default = next(
            (choice.kernel for choice in defaults(self._site) if self._accepts(choice.kernel)), None
        )
        incumbent = kernel_of(self.stored, self._site) if self.stored else default
        self._default, self._incumbent = (kernel.name if kernel else "" for kernel in (default, incumbent))
        challengers = filter(self._may_challenge, competitors(self._site))
        self._kernels = {kernel.name: kernel for kernel in (incumbent, default, *challengers) if kernel}
        for name, kernel in self._kernels.items():
            try:
                if isinstance(kernel, Manifest):
                    self._builds[name] = compiler.submit(kernel, self.target.arch)
            except KernelpoolError as error:
                self._unbuilt[name] = Trial("failed", detail=str(error))

    def job(self) -> Job:
        """Waits for the builds."""
        entrants = {}
        for name, kernel in self._kernels.items():
            try:
                if name not in self._unbuilt:
                    entrants[name] = cloudpickle.dumps(
                        (kernel, self._builds[name]() if name in self._builds else None)
                    )
            except (KernelpoolError, pickle.PicklingError, TypeError) as error:
                self._unbuilt[name] = Trial("failed", detail=str(error))
        return Job(self.problem, entrants, self._incumbent, self._default, self.rules.margin)

    def result(self, outcome: Outcome) -> Result:
        trials, winner = outcome.trials | self._unbuilt, None
        if outcome.problem_fault:
            status = f"not measured: {outcome.problem_fault}"
        elif self.stored and trials[self._incumbent].verdict == "not measured":
            status = "not measured: the stored winner ran out of memory"
        elif outcome.winner:
            status, winner = "tuned", self._winner(outcome.winner, trials)
        elif any(trial.verdict == "not measured" for trial in trials.values()):
            status = "not measured: out of memory"
        else:
            status = "no kernel passed the gate"
        return Result(self.target, self.problem, status, winner, self._default, self._incumbent, trials)

    def _winner(self, name: str, trials: dict[str, Trial]) -> Winner:
        times = {name: trial.us for name, trial in trials.items() if trial.us}
        binaries = [] if name in self._builds else [other for other in times if other in self._builds]
        best_binary = min(binaries, key=times.__getitem__, default="")
        return Winner(
            self.target,
            self.problem,
            kernel=name,
            digest=digest(self._kernels[name]),
            binary=self._builds[name]().binary_hash if name in self._builds else "",
            us=times[name],
            default_us=times.get(self._default, 0.0),
            best_binary=best_binary,
            best_binary_digest=best_binary and digest(self._kernels[best_binary]),
            rivals=self._rivals,
        )

    def _accepts(self, kernel: Kernel) -> bool:
        return not why_not(kernel, self._site, self._settings)

    def _may_challenge(self, kernel: Kernel) -> bool:
        only = self.rules.only
        is_invited = only is None or any(catalogue.is_named(kernel, name) for name in only)
        return is_invited and self._accepts(kernel)
