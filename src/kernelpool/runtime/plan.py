"""A kernel bound to a site. All that can be worked out once is, so that a call only patches addresses."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kernelpool.build import Built
from kernelpool.errors import ManifestError
from kernelpool.manifest import CallableKernel, Kernel, Launch, LibraryCall, Workspace
from kernelpool.manifest.arguments import POINTER_BYTES, SCALARS, TENSOR_MAP_BYTES, lay_out, pack_scalars
from kernelpool.manifest.expression import Facts, evaluate
from kernelpool.manifest.matcher import grid_of
from kernelpool.runtime.device import Device
from kernelpool.runtime.driver import Driver, Launcher
from kernelpool.runtime.op import Call, Op, Spec, as_outputs
from kernelpool.runtime.site import Site, span

# Takes an op's tensors and a list of their addresses, which it may change. Returns the output or outputs.
Plan = Callable[[Sequence[Any], list[int]], Any]
# A launcher; its buffer as words, and its pointers; the buffer as bytes, and its encoded parts.
_Bound = tuple[Launcher, Any, Any, Any, Any]

_WORKSPACE_ALIGNMENT = 256
_TENSOR_MAPS_KEPT = 1024  # for each argument: one plan serves the same layer of every block of a model


class Memory:
    """Where a plan gets its outputs and workspace. The gate brings its own."""

    def __init__(self, device: Device) -> None:
        self.device = device

    def allocator(self, spec: Spec) -> Callable[[], Tensor]:
        shape, strides = tuple(spec.shape), spec.empty("meta").stride()
        if self.device.is_gpu:  # the allocation that Inductor's code uses, at half of `torch.empty`'s cost
            allocate = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
            return functools.partial(allocate, shape, strides, spec.dtype)
        return functools.partial(torch.empty_strided, shape, strides, dtype=spec.dtype, device="cpu")

    def scratch(self, sizes: Sequence[int]) -> tuple[Callable[[], Tensor], list[int]]:
        """An allocator of one block for all of a call's workspaces, and where in it each one starts."""
        *starts, end = itertools.accumulate(
            (size + -size % _WORKSPACE_ALIGNMENT for size in sizes), initial=0
        )
        return self.allocator(Spec((max(end, 1),), torch.uint8)), starts

    def kept_zero(self, size: int) -> Callable[[int], int]:
        """A function from the stream to the address."""
        return functools.partial(self.device.driver.kept_zero, size)


def run_plan(plan: Plan, call: Call) -> tuple[Tensor, ...]:
    addresses = [0 if tensor is None else tensor.data_ptr() for tensor in call.tensors]
    return as_outputs(plan(call.tensors, addresses))


def plan_of(
    kernel: Kernel, built: Built | None, site: Site, device: Device, memory: Memory | None = None
) -> Plan:
    if not isinstance(kernel, CallableKernel):
        assert built
        return binary_plan(built, site, device, memory)
    if kernel.bind and device.is_gpu:
        with device.driver.outside_capture():
            if call := kernel.bind(site.facts):
                return _library_plan(call, site, device, memory)
    return callable_plan(kernel.function, site.op, site.outputs, site.options)


def callable_plan(
    function: Callable[..., Any], op: Op, outputs: Sequence[Spec], options: Sequence[Any]
) -> Plan:
    first, formats = len(op.inputs), [spec.memory_format for spec in outputs]

    def settle(result: Tensor, given: Tensor | None, memory_format: torch.memory_format) -> Tensor:
        if given is None:
            return result.contiguous(memory_format=memory_format)
        return given if result is given else given.copy_(result)

    is_one_packed = formats == [torch.contiguous_format]

    def run(tensors: Sequence[Any], addresses: list[int]) -> Any:
        results = function(*tensors, *options)
        if is_one_packed and tensors[first] is None and type(results) is Tensor:
            return results.contiguous()
        if len(formats) > 1:
            return tuple(map(settle, results, tensors[first:], formats))
        return settle(results if isinstance(results, Tensor) else results[0], tensors[first], formats[0])

    return run


def binary_plan(built: Built, site: Site, device: Device, memory: Memory | None = None) -> Plan:
    def launches(slots: list[str]) -> list[_Bound]:
        return [
            _bound(image, launch, site.facts, slots, device.driver)
            for image, launch in zip(built.images, built.manifest.launches, strict=True)
            if all(grid_of(launch, site.facts))
        ]

    return _launching_plan(launches, built.manifest.workspace, site, device, memory)


def _library_plan(call: LibraryCall, site: Site, device: Device, memory: Memory | None) -> Plan:
    def launches(slots: list[str]) -> list[_Bound]:
        return [(call.start, call.addresses, [(slot, slot) for slot in range(len(slots))], None, [])]

    workspace = [Workspace("room", str(call.workspace_bytes))] if call.workspace_bytes else []
    return _launching_plan(launches, workspace, site, device, memory)


def _launching_plan(
    launches_for: Callable[[list[str]], list[_Bound]],
    workspace: Sequence[Workspace],
    site: Site,
    device: Device,
    memory: Memory | None,
) -> Plan:
    """`launches_for` takes the names of the tensors and workspaces, in the order of their addresses."""
    memory, driver = memory or Memory(device), device.driver
    sizes = {space.name: evaluate(space.bytes, site.facts) for space in workspace}
    plain = [space for space in workspace if space.starts != "kept_zero"]
    kept = [space.name for space in workspace if space.starts == "kept_zero"]
    slots = [*site.op.tensors, *(space.name for space in plain), *kept]
    scratch, starts = memory.scratch([sizes[space.name] for space in plain]) if plain else (None, [])
    zeroed = [(slots.index(space.name), sizes[space.name]) for space in plain if space.starts == "zero"]
    kept_zero = memory.kept_zero(sizes[kept[0]]) if kept else None
    allocators = list(enumerate(map(memory.allocator, site.outputs), start=len(site.op.inputs)))
    launches, current_stream, is_emulated = launches_for(slots), driver.current_stream, driver.is_emulated

    def run(tensors: Sequence[Any], addresses: list[int]) -> Any:
        stream, outputs = current_stream(), []
        for slot, allocate in allocators:
            if (output := tensors[slot]) is None:
                output = allocate()
                addresses[slot] = output.data_ptr()
            outputs.append(output)
        if scratch:
            block = scratch()  # torch's allocator reuses it only for work later in this stream
            base = block.data_ptr()
            addresses += [base + start for start in starts]
            for slot, size in zeroed:
                driver.zero(addresses[slot], size, stream)
        if kept_zero:
            addresses.append(kept_zero(stream))
        if is_emulated:
            spans = [
                0 if tensor is None else span(tensor) for tensor in (*tensors[: -len(outputs)], *outputs)
            ]
            spans += [sizes[name] for name in slots[len(spans) :]]
            driver.watch(list(zip(slots, addresses, spans, strict=True)))
        for start, words, pointers, buffer, maps in launches:
            for word, slot in pointers:
                words[word] = addresses[slot]
            for place, slot, encode in maps:
                buffer[place] = encode(addresses[slot])
            start(stream)
        return output if len(outputs) == 1 else tuple(outputs)

    return run


def _bound(image: bytes, launch: Launch, facts: Facts, slots: list[str], driver: Driver) -> _Bound:
    arguments = pack_scalars(launch.args, facts)
    pointers: list[tuple[int, int]] = []
    maps: list[tuple[slice, int, Callable[[int], bytes]]] = []
    for arg, offset in zip(launch.args, lay_out(launch.args)[0], strict=True):
        if not arg.is_address or arg.value == "0":
            continue
        if arg.value not in slots:
            raise ManifestError(f"argument {arg.name} names {arg.value}; there are {', '.join(slots)}")
        if tensor_map := arg.tensor_map:
            parts = (tensor_map.shape, tensor_map.strides, tensor_map.im2col)
            sizes = ([evaluate(text, facts) for text in part] for part in parts)
            encode = functools.lru_cache(_TENSOR_MAPS_KEPT)(driver.tensor_map_encoder(tensor_map, *sizes))
            maps.append((slice(offset, offset + TENSOR_MAP_BYTES), slots.index(arg.value), encode))
        elif offset % POINTER_BYTES:
            maps.append((slice(offset, offset + POINTER_BYTES), slots.index(arg.value), SCALARS["u64"].pack))
        else:
            pointers.append((offset // POINTER_BYTES, slots.index(arg.value)))
    buffer = memoryview(arguments)
    words = buffer[: len(buffer) - len(buffer) % POINTER_BYTES].cast("Q")
    return driver.launcher(image, launch, grid_of(launch, facts), arguments), words, pointers, buffer, maps
