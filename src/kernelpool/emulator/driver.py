"""The emulator behind the interface of the CUDA and HIP drivers."""

import ctypes
import threading
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from kernelpool.emulator.errors import EmulatorFault
from kernelpool.emulator.launch import Function, Geometry
from kernelpool.emulator.memory import Buffer
from kernelpool.isa import codeobject
from kernelpool.manifest import Launch
from kernelpool.runtime.driver import Driver, Launcher
from kernelpool.target import Target

_FUNCTIONS_KEPT = 32


@lru_cache(_FUNCTIONS_KEPT)
def _loaded(image: bytes, entry: str, arch: str) -> Function:
    code = codeobject.parse(image, entry)
    if code.arch != arch:
        raise EmulatorFault(f"{entry} is built for {code.arch}, and the emulated device is {arch}")
    return Function(code, entry)


class _Stream(threading.local):
    """Launches finish before they return, so each thread is one stream."""

    def __init__(self) -> None:
        self.buffers: list[Buffer] = []
        self.zeros: dict[int, np.ndarray] = {}


class EmulatedDriver(Driver):
    is_emulated = True

    def __init__(self, target: Target, budget: int) -> None:
        self._target, self._budget, self._stream = target, budget, _Stream()

    def launcher(self, image: bytes, launch: Launch, grid: Sequence[int], arguments: bytearray) -> Launcher:
        function = _loaded(image, launch.source.entry, self._target.arch)
        geometry = Geometry(tuple(grid), launch.block, launch.shared)

        def run(stream: int) -> None:
            try:
                function.launch(
                    geometry, bytes(arguments), self._stream.buffers, self._budget, self._target.cus
                )
            except BaseException:
                self._stream.zeros.clear()  # a launch that was cut short may not have put its counters back
                raise

        return run

    def current_stream(self) -> int:
        return 0

    def zero(self, address: int, size: int, stream: int) -> None:
        ctypes.memset(address, 0, size)

    def kept_zero(self, size: int, stream: int) -> int:
        return self._stream.zeros.setdefault(size, np.zeros(size, np.uint8)).ctypes.data

    def watch(self, buffers: Sequence[tuple[str, int, int]]) -> None:
        self._stream.buffers = [Buffer(*buffer) for buffer in buffers]
