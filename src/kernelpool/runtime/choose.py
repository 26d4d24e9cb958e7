"""Which kernel serves a call: a forced one, a winner, or a default."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass

from kernelpool.build import Built, build, digest
from kernelpool.errors import KernelpoolError, KernelpoolWarning
from kernelpool.manifest import Kernel, Manifest
from kernelpool.manifest.matcher import first_unmet, refusal
from kernelpool.runtime import catalogue
from kernelpool.runtime.settings import Settings
from kernelpool.runtime.site import Site
from kernelpool.store import table, winners
from kernelpool.store.database import StoreError
from kernelpool.store.winners import Winner
from kernelpool.target import Target


@dataclass(frozen=True)
class Choice:
    kernel: Kernel
    reason: str
    winner: Winner | None = None  # the user's own record that led to it
    is_miss: bool = True  # the problem itself has never been tuned


def choices(site: Site, settings: Settings) -> Iterator[Choice]:
    """The kernels that accept the call, the preferred first. Later ones stand in if one cannot be built."""
    forced = next((name for name in settings.forced if site.op.name in catalogue.ops_with(name)), None)
    for choice in _forced(site, forced, settings) if forced else _preferred(site, settings):
        if not why_not(choice.kernel, site, settings):
            yield choice


def defaults(site: Site) -> Iterator[Choice]:
    """What serves the call when the user has tuned nothing. These have not been asked if they accept it."""
    for winner in winners.nearest(table.bundled(site.target, site.op.name), site.problem):
        if not staleness(winner.kernel, winner.digest):
            reason = f"the bundled winner for {winner.problem.sizes}"
            yield Choice(catalogue.find(winner.kernel), reason, is_miss=winner.problem != site.problem)
    yield from _by_rule(site)


def why_not(kernel: Kernel, site: Site, settings: Settings) -> str | None:
    if kernel.is_built_in and not catalogue.runs_on(kernel.op, kernel.family, site.target):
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
    return build(kernel, target.arch) if isinstance(kernel, Manifest) else None


def _preferred(site: Site, settings: Settings) -> Iterator[Choice]:
    yield from _stored(site)
    if settings.device and site.target == settings.device.target:
        # Emulation is for running binaries, so a callable is the last resort there.
        everything = catalogue.kernels_for(site.problem, site.target)
        others = [Choice(kernel, "it is a binary") for kernel in everything if kernel.is_built_in]
        yield from sorted(
            [*defaults(site), *others], key=lambda choice: not isinstance(choice.kernel, Manifest)
        )
    else:
        yield from defaults(site)


def _stored(site: Site) -> Iterator[Choice]:
    try:
        near = winners.around(site.target, site.problem)
    except StoreError as error:
        warnings.warn(f"{error}; defaults serve instead", KernelpoolWarning, stacklevel=1)
        return
    for winner in near:
        is_exact = winner.problem == site.problem
        if cause := staleness(winner.kernel, winner.digest):
            if is_exact:
                message = (
                    f"the winner for {winner.problem} is stale ({cause}): run `kernelpool tune --missed`"
                )
                warnings.warn(message, KernelpoolWarning, stacklevel=1)
        elif (kernel := catalogue.find(winner.kernel)).is_built_in or is_exact:
            yield Choice(kernel, f"the winner for {winner.problem.sizes}", winner, is_miss=not is_exact)


def _by_rule(site: Site) -> Iterator[Choice]:
    for family, condition in catalogue.default_rules(site.op.name):
        if not first_unmet([condition], site.facts):
            reason = "the default" if condition == "True" else f"the default where {condition}"
            yield from (
                Choice(kernel, reason) for kernel in catalogue.members(family, site.problem, site.target)
            )


def _forced(site: Site, name: str, settings: Settings) -> Iterator[Choice]:
    op = site.op.name
    if ":" in name:
        kernels = [catalogue.find(name if name.startswith(f"{op}.") else f"{op}.{name}")]
    else:
        tuned = [choice.kernel for choice in _stored(site)]
        everything = (*tuned, *catalogue.kernels_for(site.problem, site.target))
        kernels = [kernel for kernel in everything if catalogue.is_named(kernel, name)]
    refusals = [why_not(kernel, site, settings) for kernel in kernels]
    if all(refusals):
        cause = refusals[0] if refusals else f"has no kernel for it on {site.target.arch}"
        raise ValueError(f"{name} is forced, and cannot run {site.problem}: it {cause}")
    yield from (Choice(kernel, "forced", is_miss=False) for kernel in kernels)
