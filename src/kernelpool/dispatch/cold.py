"""The first call with a given layout: choose a kernel and make its plan."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch

from kernelpool.build import Built
from kernelpool.dispatch.prefetching import with_prefetch
from kernelpool.errors import BuildError, DriverError, KernelpoolError, KernelpoolWarning, ManifestError
from kernelpool.manifest import Prebuilt
from kernelpool.runtime.choose import Choice, built_for, choices
from kernelpool.runtime.device import Device
from kernelpool.runtime.op import Call, Op, as_outputs
from kernelpool.runtime.plan import Plan, callable_plan, plan_of
from kernelpool.runtime.settings import Settings, local
from kernelpool.runtime.site import Site, checked_outputs, site_of, span
from kernelpool.store import misses


def plan_for(op: Op, call: Call) -> tuple[Plan, bool]:
    """The plan, and whether it should serve later calls too."""
    specs, settings, is_final = checked_outputs(op, call), local.settings, True
    device = settings.device_for(call.tensors[0].device)
    site = site_of(op, call, device.target)
    if isinstance(site, Site):
        if settings.tuning and not (settings.forced or device.is_emulated):
            is_final = not device.is_capturing()
            if is_final:
                from kernelpool.tuner import live  # only here: serving should not pay for importing it

                live.tune([site.problem], device, settings)
        plan = with_prefetch(_first_that_builds(site, device, settings), site, device)
    else:
        plan = callable_plan(site, op, specs, call.options)
    if any(output is not None for output in call.tensors[len(op.inputs) :]):
        plan = _filling_outputs(plan, op, call)
    if device.is_gpu and torch.cuda.device_count() > 1:
        plan = _on_device(plan, device.place.index)
    return plan, is_final


def _first_that_builds(site: Site, device: Device, settings: Settings) -> Plan:
    failure: Exception = KernelpoolError(f"no kernel accepts {site.problem} on {site.target}")
    for choice in choices(site, settings):
        try:
            built = built_for(choice.kernel, device.target)
            if not _is_still_proven(choice, built, device):
                continue
            if not (choice.kernel.is_built_in or choice.winner or isinstance(choice.kernel, Prebuilt)):
                from kernelpool.tuner import live

                live.prove(choice.kernel, built, site.problem, device)
            plan = plan_of(choice.kernel, built, site, device)
        except (BuildError, DriverError, ManifestError) as error:
            warnings.warn(f"{choice.kernel.name} was passed over: {error}", KernelpoolWarning, stacklevel=1)
            failure = error
            continue
        if choice.is_miss and device.is_gpu:
            misses.log(site.problem)
        return plan
    raise failure


def _is_still_proven(choice: Choice, built: Built | None, device: Device) -> bool:
    """After a compiler upgrade, a winner's new binary goes through the gate once."""
    if not (built and choice.winner) or built.binary_hash == choice.winner.binary or device.is_emulated:
        return True
    from kernelpool.tuner import live

    return live.recheck(choice.winner, choice.kernel, built, device)


def _filling_outputs(plan: Plan, op: Op, call: Call) -> Plan:
    """Where an output shares memory with an input, the kernel writes to a copy of it."""
    first = len(op.inputs)
    spans = {slot: span(tensor) for slot, tensor in enumerate(call.tensors) if tensor is not None}
    given = [slot for slot in spans if slot >= first]
    pairs = [(out, spans[out], slot, spans[slot]) for out in given for slot in spans if slot < first]

    def run(tensors: Sequence[Any], addresses: list[int]) -> Any:
        torch._C._increment_version([tensors[slot] for slot in given])
        for out, out_span, slot, size in pairs:
            if -out_span < addresses[out] - addresses[slot] < size:
                return through_copies(list(tensors), addresses)
        return plan(tensors, addresses)

    def through_copies(tensors: list[Any], addresses: list[int]) -> Any:
        originals = tensors[first:]
        for slot in given:
            out = tensors[slot]
            offset = (
                addresses[slot] % 16 // out.itemsize
            )  # the plan holds for this alignment and these strides
            room = out.new_empty(offset + spans[slot] // out.itemsize)
            tensors[slot] = room.as_strided(out.shape, out.stride(), offset).copy_(out)
            addresses[slot] = tensors[slot].data_ptr()
        results = zip(as_outputs(plan(tensors, addresses)), originals, strict=True)
        outputs = tuple(result if out is None else out.copy_(result) for result, out in results)
        return outputs[0] if len(outputs) == 1 else outputs

    return run


def _on_device(plan: Plan, index: int) -> Plan:
    def run(tensors: Sequence[Any], addresses: list[int]) -> Any:
        if torch._C._cuda_getDevice() == index:
            return plan(tensors, addresses)
        with torch.cuda.device(index):
            return plan(tensors, addresses)

    return run
