"""What goes into a pack. Nothing is compiled here."""

import bisect
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from kernelpool.manifest import Kernel, Manifest
from kernelpool.manifest.matcher import LAYOUT_SUFFIX
from kernelpool.ops.general_problems import GENERAL
from kernelpool.pack.targets import Wanted
from kernelpool.problem import Problem, ProblemError, parse_problem
from kernelpool.runtime import catalogue
from kernelpool.runtime.choose import by_rule, own_defaults, staleness, why_not
from kernelpool.runtime.settings import Settings
from kernelpool.runtime.site import Site, example_site
from kernelpool.store.archive import Row, Rule
from kernelpool.store.winners import MOST_NEIGHBOURS, Winner, everything, nearest, split
from kernelpool.target import Target

_OWN, _CALLABLE, _STAND_IN, _LAST_RESORT = range(4)  # the order of general kernels


@dataclass
class Draft:
    """A table before its kernels are built."""

    manifests: dict[str, Manifest] = field(default_factory=dict)
    rows: dict[tuple[Problem, Target], Row] = field(default_factory=dict)
    ranked_rules: list[tuple[int, Rule]] = field(default_factory=list)

    @property
    def rules(self) -> list[Rule]:
        ordered = sorted(self.ranked_rules, key=lambda entry: (entry[0], not entry[1].most, entry[1].most))
        firsts: dict[tuple[str, int], Rule] = {}
        for _, rule in ordered:
            firsts.setdefault((rule.kernel, rule.most), rule)
        return list(firsts.values())

    @property
    def essential(self) -> set[str]:
        """The kernels without which the pack would not do what was asked: winners and last resorts."""
        won = (name for row in self.rows.values() if row.is_winner for name in row.kernels)
        return {*won, *(rule.kernel for rank, rule in self.ranked_rules if rank == _LAST_RESORT)}

    def hold(self, kernels: Iterable[Kernel]) -> tuple[str, ...]:
        named = {kernel.name: kernel for kernel in kernels}
        self.manifests |= {name: kernel for name, kernel in named.items() if isinstance(kernel, Manifest)}
        return tuple(named)

    def add_row(self, problem: Problem, target: Target, kernels: Iterable[Kernel], is_winner: bool) -> None:
        row = Row(target.sku, target.cus, split(problem)[1], problem.sizes, self.hold(kernels), is_winner)
        self.rows[problem, target] = row

    def add_rule(self, rank: int, kernel: Kernel, problem: Problem, most: int = 0) -> None:
        self.hold([kernel])
        self.ranked_rules.append((rank, Rule(kernel.name, most, problem.sizes)))


class _Neighbours:
    """Winners in order of size, so that finding those near a problem takes no pass over them all."""

    def __init__(self, winners: Iterable[Winner]) -> None:
        self._winners = sorted(winners, key=lambda winner: split(winner.problem))
        self._places = [split(winner.problem) for winner in self._winners]

    def of(self, problem: Problem) -> list[Winner]:
        at = bisect.bisect_left(self._places, split(problem))
        return nearest(self._winners[max(at - MOST_NEIGHBOURS, 0) : at + MOST_NEIGHBOURS], problem)


def stored_winners(problems: Sequence[Problem] | None, wanted: Sequence[Wanted]) -> list[Winner]:
    """The winners of the problems and of others that differ only in the elastic size; for None, all."""
    natives = (problem.native(want.target) for problem in problems or () for want in wanted)
    asked = {(problem.op, split(problem)[0]) for problem in natives}
    return [w for w in everything() if problems is None or (w.problem.op, split(w.problem)[0]) in asked]


def select(
    wanted: Sequence[Wanted],
    problems: Sequence[Problem],
    winners: Sequence[Winner],
    *,
    candidates: int = 1,
    ops: Iterable[str] = GENERAL,
    note: Callable[[str], None] = lambda message: None,
) -> dict[tuple[str, str], Draft]:
    """By architecture and op. `ops` get general kernels, as do the ops of the problems and the winners."""
    drafts: dict[tuple[str, str], Draft] = {}
    for want in sorted(set(wanted), key=repr):
        target = want.target
        own = sorted((winner for winner in winners if want.includes(winner.target)), key=repr)
        listed = sorted({problem.native(target) for problem in problems}, key=str)
        seen = [*listed, *(winner.problem for winner in own)]
        for op in sorted({*ops, *(problem.op for problem in seen)}):
            draft = drafts.setdefault((target.arch, op), Draft())
            sound = _add_winners(draft, [winner for winner in own if winner.problem.op == op], note)
            neighbours = _Neighbours(winner for winner in sound if winner.target.cus == target.cus)
            for problem in (problem for problem in listed if problem.op == op):
                near = neighbours.of(problem)
                if not (near and near[0].problem == problem):
                    _add_listed(draft, example_site(problem, target), near, candidates)
            _add_general(draft, op, target, [problem for problem in seen if problem.op == op])
    return drafts


def general_problems(op: str, shapes: Iterable[str], kind: str) -> Iterator[Problem]:
    for shape in shapes:
        with contextlib.suppress(ProblemError):
            yield parse_problem(op, f"{shape} {kind}")


def _add_winners(draft: Draft, winners: Iterable[Winner], note: Callable[[str], None]) -> list[Winner]:
    """Returns those that are not stale."""
    sound, why_stale = [], functools.cache(staleness)
    for winner in winners:
        if cause := why_stale(winner.kernel, winner.digest):
            note(f"left out the winner for {winner.problem} on {winner.target}: {cause}")
            continue
        kernels = [catalogue.find(winner.kernel)]
        if not isinstance(kernels[0], Manifest):
            if winner.best_binary and not why_stale(winner.best_binary, winner.best_binary_digest):
                kernels.append(catalogue.find(winner.best_binary))
        elif kernels[0].atomics:  # for the callers who do not allow them
            kernels += itertools.islice(_binaries(example_site(winner.problem, winner.target), []), 1)
        draft.add_row(winner.problem, winner.target, kernels, is_winner=True)
        sound.append(winner)
    return sound


def _add_listed(draft: Draft, site: Site, near: Sequence[Winner], candidates: int) -> None:
    """The default, the next best binaries, and every foreign kernel that takes the problem, last of all."""
    tuned = (kernel for winner in near if (kernel := catalogue.find(winner.kernel)).is_built_in)
    preferred = _accepting(site, (*tuned, *(choice.kernel for choice in own_defaults(site))))
    foreign = (kernel for kernel in catalogue.foreign(site.op.name) if isinstance(kernel, Manifest))
    kernels = [
        *preferred[:1],
        *itertools.islice(_binaries(site, preferred), candidates),
        *_accepting(site, sorted(foreign, key=lambda kernel: kernel.name), Settings(atomics=True)),
    ]
    draft.add_row(site.problem, site.target, kernels, is_winner=False)


def _add_general(draft: Draft, op: str, target: Target, seen: Sequence[Problem]) -> None:
    """Fast kernels for the kinds in use, or else for the commonest, and a last resort for every kind."""
    general = GENERAL[op]
    in_use = sorted({kind for problem in seen for kind in _kinds_of(problem)})
    examples = (next(general_problems(op, general.usual, kind)) for kind in general.kinds)
    native = [_kinds_of(problem.native(target))[0] for problem in examples]
    for kind in in_use or native[:1]:
        usual = list(general_problems(op, general.usual, kind))
        for problem in usual:
            site = example_site(problem, target)
            preferred = _accepting(site, (choice.kernel for choice in by_rule(site)))
            size, largest = (split(other)[1] for other in (problem, usual[-1]))
            has_own = bool(preferred) and isinstance(preferred[0], Manifest)
            if preferred and not has_own:
                draft.add_rule(_CALLABLE, preferred[0], problem)
            for kernel in itertools.islice(_binaries(site, preferred), 1):
                draft.add_rule(_OWN if has_own else _STAND_IN, kernel, problem, size * (size < largest))
    for kind in dict.fromkeys((*native, *in_use)):
        for problem in itertools.islice(general_problems(op, general.awkward, kind), 1):
            site = example_site(problem, target)
            preferred = _accepting(site, (choice.kernel for choice in by_rule(site)))
            for kernel in itertools.islice(_binaries(site, preferred), 1):
                draft.add_rule(_LAST_RESORT, kernel, problem)


def _kinds_of(problem: Problem) -> list[str]:
    """Its types and options. Packed weights may be unpacked on the way, so also the kind without layouts."""
    flags = GENERAL[problem.op].flags
    names = {
        field.name for field in dataclasses.fields(problem) if field.type is not int or field.name in flags
    }
    names -= {"sliced", "same"}
    pairs = [pair for pair in problem.sizes.split() if pair.partition("=")[0] in names]
    return [" ".join(pairs), " ".join(pair for pair in pairs if f"{LAYOUT_SUFFIX}=" not in pair)]


def _binaries(site: Site, preferred: Sequence[Kernel]) -> Iterator[Kernel]:
    """The built-in manifests that take the call: the best guess of each family in turn, then its second."""
    own = [kernel for kernel in catalogue.kernels_for(site.problem, site.target) if kernel.is_built_in]
    families: dict[str, dict[str, Kernel]] = {}
    for kernel in (*preferred, *_accepting(site, own)):
        if isinstance(kernel, Manifest):
            families.setdefault(kernel.family, {})[kernel.name] = kernel
    turns = itertools.zip_longest(*(members.values() for members in families.values()))
    return filter(None, itertools.chain.from_iterable(turns))


def _accepting(site: Site, kernels: Iterable[Kernel], settings: Settings | None = None) -> list[Kernel]:
    return [kernel for kernel in kernels if not why_not(kernel, site, settings or Settings())]
