"""A launch: the state that the descriptor asks for, and the grid in batches of blocks."""

import math
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from kernelpool.emulator.errors import EmulatorFault
from kernelpool.emulator.instructions.transfers import ADD_THREAD_ID
from kernelpool.emulator.memory import Buffer, Memory
from kernelpool.emulator.program import Program
from kernelpool.emulator.waves import EXEC, SATURATE, TTMP, Waves, to_words
from kernelpool.isa.codeobject import CodeObject, Kernel
from kernelpool.isa.descriptor import PRELOAD_HEADER
from kernelpool.isa.elf import align_up
from kernelpool.isa.targets import is_cdna
from kernelpool.target import shared_limit

_MOST_THREADS = 1024
_MOST_SCRATCH = 1 << 14
_WAVES_IN_A_BATCH = 512
_ARGUMENT_ALIGNMENT = 64  # compilers widen their loads of the last arguments


@dataclass(frozen=True)
class Geometry:
    grid: tuple[int, ...]  # in blocks, x first
    block: tuple[int, ...]
    shared: int = 0  # dynamic LDS

    def __post_init__(self) -> None:
        object.__setattr__(self, "grid", (*self.grid, 1, 1, 1)[:3])
        object.__setattr__(self, "block", (*self.block, 1, 1, 1)[:3])


class Function:
    """One kernel of a code object, loaded."""

    def __init__(self, code: CodeObject, entry: str) -> None:
        if entry not in code.kernels:
            raise EmulatorFault(f"the binary has no kernel {entry}; it has {', '.join(code.kernels)}")
        self._kernel = code.kernels[entry]
        self._program = Program(code, self._kernel)
        self._image = np.zeros(max(segment.address + segment.size for segment in code.segments), np.uint8)
        for segment in code.segments:
            self._image[segment.address :][: len(segment.data)] = np.frombuffer(segment.data, np.uint8)
        base = self._image.ctypes.data
        self._segments = [Buffer("the binary", base + s.address, s.size, s.writable) for s in code.segments]

    def launch(
        self,
        geometry: Geometry,
        arguments: bytes,
        buffers: Iterable[Buffer],
        budget: int,
        resident: int = 1,
    ) -> None:
        """At least `resident` blocks run at once, for kernels whose blocks wait for one another."""
        kernel, descriptor = self._kernel, self._kernel.descriptor
        threads, lds = math.prod(geometry.block), descriptor.lds_bytes + geometry.shared
        _check_resources(kernel, threads, lds)
        kernarg = _argument_segment(kernel, geometry, arguments)
        packet = _dispatch_packet(kernel, geometry, kernarg)
        constants = [
            Buffer.of("the arguments", kernarg, False),
            Buffer.of("the dispatch packet", packet, False),
        ]
        memory = Memory([*buffers, *constants, *self._segments])
        user = _user_registers(kernel, kernarg, packet)
        width, blocks = descriptor.wave_size, math.prod(geometry.grid)
        per_block = -(-threads // width)
        batch = max(_WAVES_IN_A_BATCH // per_block, resident)
        for first in range(0, blocks, batch):
            ids = np.arange(first, min(first + batch, blocks))
            w = Waves(len(ids), per_block, width, descriptor.vgprs, lds, descriptor.scratch_bytes, memory)
            w.image = self._image.ctypes.data
            _start(w, kernel, geometry, ids, user)
            with np.errstate(all="ignore"):
                self._program.run(w, budget)


def _check_resources(kernel: Kernel, threads: int, lds: int) -> None:
    descriptor, most_threads = kernel.descriptor, min(kernel.most_threads or _MOST_THREADS, _MOST_THREADS)
    if not 0 < threads <= most_threads:
        raise EmulatorFault(f"{kernel.name}: a block of {threads} threads, and it takes 1 to {most_threads}")
    if lds > (limit := shared_limit(descriptor.arch)):
        raise EmulatorFault(f"{kernel.name}: {lds} bytes of LDS, and {descriptor.arch} has {limit}")
    if (scratch := descriptor.scratch_bytes) > _MOST_SCRATCH:
        raise EmulatorFault(f"{kernel.name}: {scratch} bytes of scratch a lane, of {_MOST_SCRATCH} here")


def _argument_segment(kernel: Kernel, geometry: Geometry, arguments: bytes) -> np.ndarray:
    """The caller's arguments, and those that the runtime adds."""
    size = max(kernel.kernarg_size, len(arguments), 1)
    segment = bytearray(arguments.ljust(align_up(size, _ARGUMENT_ALIGNMENT), b"\0"))
    dimensions = max(i + 1 for i in range(3) if i == 0 or geometry.grid[i] * geometry.block[i] > 1)
    hidden = {"hidden_grid_dims": dimensions, "hidden_dynamic_lds_size": geometry.shared}
    for axis, blocks, threads in zip("xyz", geometry.grid, geometry.block, strict=True):
        hidden |= {f"hidden_block_count_{axis}": blocks, f"hidden_group_size_{axis}": threads}
    for arg in kernel.args:
        if arg.kind in hidden:
            segment[arg.offset : arg.offset + arg.size] = hidden[arg.kind].to_bytes(arg.size, "little")
    return np.frombuffer(segment, np.uint8).copy()


def _dispatch_packet(kernel: Kernel, geometry: Geometry, kernarg: np.ndarray) -> np.ndarray:
    """HSA's `hsa_kernel_dispatch_packet_t`, whose grid counts threads."""
    threads = [blocks * size for blocks, size in zip(geometry.grid, geometry.block, strict=True)]
    if max(threads) >= 1 << 32:
        raise EmulatorFault(f"{kernel.name}: the grid has {max(threads)} threads on one axis, over 32 bits")
    sizes = kernel.descriptor.scratch_bytes, kernel.descriptor.lds_bytes + geometry.shared
    packet = struct.pack("<2xH3H2x3I2I8xQ16x", 3, *geometry.block, *threads, *sizes, kernarg.ctypes.data)
    return np.frombuffer(packet, np.uint8).copy()


def _user_registers(kernel: Kernel, kernarg: np.ndarray, packet: np.ndarray) -> list[int]:
    fields = kernel.descriptor.fields
    in_order: dict[str, Sequence[int]] = {
        "private_segment_buffer": (0, 0, 0, ADD_THREAD_ID),
        "dispatch_ptr": _pointer_words(packet),
        "queue_ptr": (0, 0),
        "kernarg_segment_ptr": _pointer_words(kernarg),
        "dispatch_id": (0, 0),
        "flat_scratch_init": (0, 0),
        "private_segment_size": (kernel.descriptor.scratch_bytes,),
    }
    words = [word for name, value in in_order.items() if fields.get(f"user_sgpr_{name}") for word in value]
    preloaded = kernarg.view(np.uint32)[fields.get("user_sgpr_kernarg_preload_offset", 0) :]
    return words + preloaded[: fields.get("user_sgpr_kernarg_preload_length", 0)].tolist()


def _pointer_words(array: np.ndarray) -> tuple[int, int]:
    high, low = divmod(array.ctypes.data, 1 << 32)
    return low, high


def _start(w: Waves, kernel: Kernel, geometry: Geometry, blocks: np.ndarray, user: list[int]) -> None:
    descriptor, fields = kernel.descriptor, kernel.descriptor.fields
    w.pc[:] = kernel.entry + PRELOAD_HEADER * descriptor.preloads_arguments
    w.s[: len(user)] = np.array(user, np.uint32)[:, None, None]
    w.s[SATURATE] = fields["fp16_overflow"]

    wave = w.ids[:, None] % w.per_block
    z, y, x = np.unravel_index(blocks.repeat(w.per_block), geometry.grid[::-1])
    if is_cdna(descriptor.arch):
        in_order = {
            "workgroup_id_x": x,
            "workgroup_id_y": y,
            "workgroup_id_z": z,
            "workgroup_info": (wave[:, 0] == 0) << 31 | w.per_block,
            "private_segment_wavefront_offset": 0,
        }
        system = [value for name, value in in_order.items() if fields.get(f"system_sgpr_{name}")]
        for row, value in enumerate(system, fields["user_sgpr_count"]):
            w.s[row, :, 0] = value
    else:
        w.s[TTMP + 7 : TTMP + 10, :, 0] = [y | z << 16, wave[:, 0] << 25, x]

    thread = wave * w.width + w.lane
    columns, rows, _ = geometry.block
    coordinates = thread % columns, thread // columns % rows, thread // (columns * rows)
    w.v[0] = sum(c << 10 * i for i, c in enumerate(coordinates[: fields["system_vgpr_workitem_id"] + 1]))
    w.s[EXEC : EXEC + w.width // 32] = to_words(thread < math.prod(geometry.block))
