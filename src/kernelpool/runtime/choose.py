"""Which kernel serves a call: a forced one, a winner, or a default.

The module of a family of binaries imports Triton. So where a pack serves the op, kernels are looked for there
and among the callables, and in those modules only as a last resort.
"""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from kernelpool.build import Built, build, digest
from kernelpool.build.built import recipe_of
from kernelpool.errors import KernelpoolError, KernelpoolWarning
from kernelpool.manifest import Kernel, Manifest, Prebuilt
from kernelpool.manifest.matcher import first_unmet, refusal
from kernelpool.problem import problem_types
from kernelpool.runtime import catalogue, packs
from kernelpool.runtime.settings import Settings
from kernelpool.runtime.site import Site
from kernelpool.store import table, winners
from kernelpool.store.archive import Table
from kernelpool.store.database import StoreError
from kernelpool.store.winners import Winner
from kernelpool.target import Target

_CPU = Target("cpu", "", 1)


@dataclass(frozen=True)
class Choice:
    kernel: Kernel
    reason: str
    winner: Winner | None = None  # the user's own record that led to it
    is_miss: bool = True  # the problem itself has never been tuned


def choices(site: Site, settings: Settings) -> Iterator[Choice]:
    """The kernels that accept the call, the preferred first. Later ones stand in if one cannot be built."""
    forced = next((name for name in settings.forced if site.op.name in ops_with(name)), None)
    for choice in _forced(site, forced, settings) if forced else _preferred(site, settings):
        if not why_not(choice.kernel, site, settings):
            yield choice


def defaults(site: Site) -> Iterator[Choice]:
    """What serves the call when the user has tuned nothing. These have not been asked if they accept it."""
    tables = packs.tables_for(site.target.arch, site.op.name)
    yield from offered(packs.listed(tables, site.problem, site.target), site)
    yield from offered(packs.general(tables, site.problem), site)
    if not _compiles(site, tables):
        yield from (Choice(kernel, "it needs no compiler") for kernel in _callables(site))
    if site.target.vendor == "cpu" or not packs.why_no_compiler():
        yield from own_defaults(site)


def own_defaults(site: Site) -> Iterator[Choice]:
    """The defaults as they are with no pack."""
    for winner in winners.nearest(table.bundled(site.target, site.op.name), site.problem):
        # For a size beyond the winner's own, the rules choose better than its too small tiles would.
        covers = winners.split(winner.problem) >= winners.split(site.problem)
        if covers and not staleness(winner.kernel, winner.digest):
            reason = f"the bundled winner for {winner.problem.sizes}"
            yield Choice(catalogue.find(winner.kernel), reason, is_miss=winner.problem != site.problem)
    yield from by_rule(site)


def competitors(site: Site) -> list[Kernel]:
    """Everything that may race on the call, before any has been asked whether it accepts it."""
    tables = packs.tables_for(site.target.arch, site.op.name)
    if _compiles(site, tables):
        return catalogue.kernels_for(site.problem, site.target)
    offers = (
        packs.Offer(pack, name, "", is_exact=True, has_won=True) for pack in tables for name in pack.names
    )
    found = (*(choice.kernel for choice in offered(offers, site)), *_callables(site))
    return list({kernel.name: kernel for kernel in (*catalogue.foreign(site.op.name), *found)}.values())


def kernel_of(winner: Winner, site: Site) -> Kernel | None:
    """The winner's kernel, unless it has changed or cannot be had here."""
    tables = packs.tables_for(site.target.arch, site.op.name)
    for pack in tables:
        if winner.kernel in pack and pack.listing(winner.kernel).digest == winner.digest:
            return pack.kernel(winner.kernel)
    if _is_compiled(winner.kernel, site) and (
        (tables and winner.problem != site.problem) or packs.why_no_compiler()
    ):
        return None
    return None if staleness(winner.kernel, winner.digest) else catalogue.find(winner.kernel)


def ops_with(name: str) -> list[str]:
    """The ops that have the family that `name` starts with, in the catalogue or in a pack."""
    head = name.partition(":")[0]
    return catalogue.ops_with(name) or [
        op
        for op in problem_types()
        for pack in packs.every_table(op)
        if any(kernel.partition(":")[0] in (head, f"{op}.{head}") for kernel in pack.names)
    ]


def why_not(kernel: Kernel, site: Site, settings: Settings) -> str | None:
    is_listed = kernel.is_built_in and not isinstance(kernel, Prebuilt)
    if is_listed and not catalogue.runs_on(kernel.op, kernel.family, site.target):
        return f"does not run on {site.target.arch}"
    if kernel.atomics and not settings.atomics:
        return "has floating-point atomics, which need kernelpool.allow_atomics()"
    return refusal(kernel, site.facts)


def staleness(name: str, recorded_digest: str) -> str | None:
    try:
        return None if digest(catalogue.find(name)) == recorded_digest else "the kernel has changed"
    except KernelpoolError:
        return "the kernel is gone"


def built_for(kernel: Kernel, target: Target) -> Built | None:
    """None for a callable, which needs no build."""
    if not isinstance(kernel, Manifest):
        return None
    if any(launch.source.language != "binary" for launch in kernel.launches):
        if packs.is_strict():
            raise KernelpoolError(f"{kernel.name} is in no loaded pack, and {packs.why_no_compiler()}")
        bundled = packs.bundled_table(target.arch, kernel.op)
        if bundled and kernel.name in bundled:
            listing = bundled.listing(kernel.name)
            if (listing.digest, listing.recipe) == (digest(kernel), recipe_of(kernel, target.arch)):
                kernel = bundled.kernel(kernel.name)
    return build(kernel, target.arch)


def _preferred(site: Site, settings: Settings) -> Iterator[Choice]:
    stored = list(_stored(site))
    yield from (choice for choice in stored if not choice.is_miss)
    tables = packs.tables_for(site.target.arch, site.op.name)
    won = (offer for offer in packs.listed(tables, site.problem, site.target) if offer.is_settled)
    yield from offered(won, site)
    yield from (choice for choice in stored if choice.is_miss)
    if settings.device and site.target == settings.device.target:
        # Emulation is for running binaries, so a callable is the last resort there.
        yield from (choice for choice in defaults(site) if isinstance(choice.kernel, Manifest))
        others = [Choice(kernel, "it is a binary") for kernel in competitors(site) if kernel.is_built_in]
        yield from (choice for choice in others if isinstance(choice.kernel, Manifest))
    yield from defaults(site)
    if cause := packs.why_no_compiler():
        raise KernelpoolError(f"no pack has a kernel for {site.problem} on {site.target.arch}, and {cause}")


def _stored(site: Site) -> Iterator[Choice]:
    try:
        near = winners.around(site.target, site.problem)
    except StoreError as error:
        warnings.warn(f"{error}; defaults serve instead", KernelpoolWarning, stacklevel=1)
        return
    for winner in near:
        is_exact, kernel = winner.problem == site.problem, kernel_of(winner, site)
        if kernel and (kernel.is_built_in or is_exact):
            yield Choice(kernel, f"the winner for {winner.problem.sizes}", winner, is_miss=not is_exact)
        elif is_exact:
            cause = _is_compiled(winner.kernel, site) and packs.why_no_compiler()
            fate = (
                f"in no loaded pack, and {cause}"
                if cause
                else (f"stale ({staleness(winner.kernel, winner.digest)}): run `kernelpool tune --missed`")
            )
            warnings.warn(f"the winner for {winner.problem} is {fate}", KernelpoolWarning, stacklevel=1)


def offered(offers: Iterable[packs.Offer], site: Site) -> Iterator[Choice]:
    """The kernels that packs name for the call."""
    for pack, name, reason, is_exact, has_won, is_settled in offers:
        is_proven = is_exact and has_won  # a foreign kernel serves only the problems that it was gated on
        if name not in pack:
            is_own = name.partition(":")[0].removeprefix(f"{pack.op}.") in catalogue.families(pack.op)
            for kernel in _callables(site) if is_own else catalogue.foreign(pack.op) if is_proven else ():
                if kernel.name == name:
                    yield Choice(kernel, reason, is_miss=not is_settled)
        elif not first_unmet(pack.listing(name).requires, site.facts):  # which spares reading its binaries
            kernel = pack.kernel(name)
            if kernel.is_built_in or is_proven:
                yield Choice(kernel, reason, is_miss=not is_settled)


def _compiles(site: Site, tables: Sequence[Table]) -> bool:
    return not tables and (site.target.vendor == "cpu" or not packs.why_no_compiler())


def _is_compiled(name: str, site: Site) -> bool:
    """Whether the name is of a built-in family of binaries. Only families of callables run on the CPU."""
    op = site.op.name
    family = name.partition(":")[0].removeprefix(f"{op}.")
    return family in catalogue.families(op) and not catalogue.runs_on(op, family, _CPU)


def _callables(site: Site) -> Iterator[Kernel]:
    for family in catalogue.families(site.op.name):
        if not _is_compiled(family, site):
            yield from catalogue.members(family, site.problem, site.target)


def by_rule(site: Site) -> Iterator[Choice]:
    """The op's DEFAULTS."""
    for family, condition in catalogue.default_rules(site.op.name):
        if not first_unmet([condition], site.facts):
            reason = "the default" if condition == "True" else f"the default where {condition}"
            yield from (
                Choice(kernel, reason) for kernel in catalogue.members(family, site.problem, site.target)
            )


def _forced(site: Site, name: str, settings: Settings) -> Iterator[Choice]:
    op = site.op.name
    full_name = name if name.startswith(f"{op}.") else f"{op}.{name}"
    tables = packs.tables_for(site.target.arch, op)
    if ":" in name:
        kernels: list[Kernel] = [pack.kernel(full_name) for pack in tables if full_name in pack]
    else:
        near = offered(packs.listed(tables, site.problem, site.target), site)
        everything = (*(choice.kernel for choice in (*_stored(site), *near)), *competitors(site))
        kernels = [kernel for kernel in everything if catalogue.is_named(kernel, name)]
    if not kernels and _is_compiled(name, site) and (cause := packs.why_no_compiler()):
        raise KernelpoolError(f"{name} is forced, but no pack has it for {site.problem}, and {cause}")
    if not kernels and ":" in name:
        kernels = [catalogue.find(full_name)]
    elif not kernels and _is_compiled(name, site):
        kernels = list(catalogue.members(full_name.partition(".")[2], site.problem, site.target))
    refusals = [why_not(kernel, site, settings) for kernel in kernels]
    if all(refusals):
        cause = refusals[0] if refusals else f"has no kernel for it on {site.target.arch}"
        raise ValueError(f"{name} is forced, and cannot run {site.problem}: it {cause}")
    yield from (Choice(kernel, "forced", is_miss=False) for kernel in kernels)
