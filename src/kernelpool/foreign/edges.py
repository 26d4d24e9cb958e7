"""Small problems at the edges of what a kernel claims: the least, the most ragged and the largest sizes."""

import ast
import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

from kernelpool.foreign.conditions import names_in
from kernelpool.manifest import Kernel, Manifest
from kernelpool.manifest.expression import parse
from kernelpool.manifest.matcher import first_unmet, refusal
from kernelpool.problem import Problem, ProblemError
from kernelpool.runtime.op import op_named
from kernelpool.runtime.site import example_site, target_facts
from kernelpool.target import Target

LARGEST_SIZE = 1 << 14
MOST_VARIANTS = 6
_MOST_TILE = 512
_QUICK_FLOPS = 1 << 32


def edge_problems(kernel: Kernel, target: Target) -> list[Problem]:
    """Empty if no problem was found that the kernel accepts on the target."""
    search = _Search(kernel, target)
    if not (usual := search.first_accepted()):
        return []
    found = [usual, *search.edges(usual), *itertools.islice(search.variants(usual), MOST_VARIANTS)]
    return [each for each in dict.fromkeys(found) if each.flops <= max(_QUICK_FLOPS, 32 * usual.flops)]


def first_problem(kernel: Kernel, target: Target) -> Problem | None:
    return _Search(kernel, target).first_accepted()


class _Search:
    def __init__(self, kernel: Kernel, target: Target) -> None:
        self.kernel, self.target, self.op = kernel, target, op_named(kernel.op)
        self.known = target_facts(target)
        self.names = {text: names_in(text) for text in kernel.requires}
        launches = kernel.launches if isinstance(kernel, Manifest) else ()
        grids = [text for launch in launches for text in launch.grid]
        # The numbers that stand beside each name: tiles, divisors and limits.
        self.numbers: dict[str, set[int]] = {}
        for text in (*kernel.requires, *grids):
            constants = (node.value for node in ast.walk(parse(text)) if isinstance(node, ast.Constant))
            numbers = {value for value in constants if type(value) is int and 1 < value <= LARGEST_SIZE}
            for name in names_in(text):
                self.numbers.setdefault(name, set()).update(numbers)
        self.fields = {field.name: field for field in dataclasses.fields(self.op.problem)}
        self.allowed = {name: self._allowed(name) for name in self.fields}
        self.sizes = [
            name
            for name, field in self.fields.items()
            if field.default is dataclasses.MISSING and field.type is int
        ]

    def first_accepted(self) -> Problem | None:
        """Sizes that fill one tile and end inside another, or failing that some near the op's samples."""
        on_the_chip = (text for text, names in self.names.items() if names <= self.known.keys())
        if first_unmet(on_the_chip, self.known) or not all(self.allowed.values()):
            return None
        samples = self.op.samples
        for start in (self._nearest(samples[0], True), *(self._nearest(each, False) for each in samples)):
            if problem := self._accepted(self._improved(start)):
                return problem
        return None

    def edges(self, usual: Problem) -> Iterator[Problem]:
        least = usual
        for name in self.sizes:
            allowed, tile = self.allowed[name], self._tile(name)
            is_bounded = allowed[-1] <= max(self.numbers.get(name, ()), default=0)
            orders = [
                allowed,
                allowed[1:],
                [size for size in allowed if size % tile == 0],
                [size for size in allowed if size > max(2 * tile, 256)],
            ]
            for order in (*orders, *([allowed[::-1]] if is_bounded else [])):
                yield from itertools.islice(self._with(usual, name, order[:40]), 1)
            least = next(self._with(least, name, allowed[:40]), least)
        yield least

    def variants(self, usual: Problem) -> Iterator[Problem]:
        for name in [name for name in self.fields if name not in self.sizes]:
            others = (each for each in self._with(usual, name, self.allowed[name][:8]) if each != usual)
            yield from itertools.islice(others, 1)

    def _with(self, problem: Problem, name: str, values: list[Any]) -> Iterator[Problem]:
        return filter(None, (self._accepted(problem.values | {name: value}) for value in values))

    def _accepted(self, values: dict[str, Any]) -> Problem | None:
        return None if self._unmet(values) else self.op.problem(**values)

    def _unmet(self, values: dict[str, Any]) -> float:
        """How many of the kernel's conditions do not hold."""
        try:
            facts = example_site(self.op.problem(**values), self.target).facts
        except ProblemError:
            return math.inf
        count = sum(bool(first_unmet([text], facts)) for text in self.kernel.requires)
        return count or bool(refusal(self.kernel, facts))

    def _improved(self, values: dict[str, Any]) -> dict[str, Any]:
        """Changes one field at a time, sizes last, for as long as that meets more conditions."""
        unmet = self._unmet(values)
        while unmet:
            names = sorted(values, key=self.sizes.__contains__)
            changed = (values | {name: value} for name in names for value in self._spread(name))
            scored = ((count, each) for each in changed if (count := self._unmet(each)) < unmet)
            unmet, values = next(scored, (0, values))
        return values

    def _spread(self, name: str) -> list[Any]:
        """The first few allowed values, and round ones for conditions that join several sizes."""
        allowed = self.allowed[name]
        rounds = (*self.numbers.get(name, ()), 16, 32, 64, 128, 256, 512)
        return [*allowed[:6], *(size for size in rounds if size in allowed[6:])]

    def _tile(self, name: str) -> int:
        return max(number for number in (*self.numbers.get(name, ()), 16) if number <= _MOST_TILE)

    def _allowed(self, name: str) -> list[Any]:
        """The field's values that the conditions on it alone allow, the default or the least first."""
        field = self.fields[name]
        if field.type is int:
            steps = {*self.numbers.get(name, ()), 32, 128, math.lcm(*self.numbers.get(name, ()))}
            near = (step * times + off for step in steps for times in range(1, 9) for off in (-1, 0, 1))
            values: list[Any] = sorted(
                size for size in {*range(600), *near, LARGEST_SIZE} if size <= LARGEST_SIZE
            )
            values = values if field.default == 0 else values[1:]
        else:
            values = list(self.op.problem.choices.get(name, (False, True)))
        own = [text for text, names in self.names.items() if names - self.known.keys() == {name}]
        allowed = (
            [value for value in values if not first_unmet(own, {name: value, **self.known})]
            if own
            else values
        )
        return sorted(allowed, key=lambda value: value != field.default)

    def _nearest(self, sample: Problem, is_ragged: bool) -> dict[str, Any]:
        values = {}
        for name, allowed in self.allowed.items():
            own = getattr(sample, name)
            if name in self.sizes:
                least = self._tile(name) + 1 if is_ragged else own
                beyond = [size for size in allowed if size >= least][: 4 if is_ragged else 1]
                values[name] = min(beyond or allowed[-1:], key=lambda size: size & -size)
            else:
                values[name] = allowed[0] if is_ragged or own not in allowed else own
        return values
