"""The HIP driver. Calls and constants are those of hip_runtime_api.h."""

import ctypes
from collections.abc import Sequence
from ctypes import addressof, c_char, c_char_p, c_size_t, c_void_p
from pathlib import Path

from kernelpool.errors import DriverError
from kernelpool.manifest import Launch
from kernelpool.runtime.driver import Launcher
from kernelpool.runtime.native import NativeDriver

_BUFFER_POINTER, _BUFFER_SIZE, _END = 1, 2, 3  # HIP_LAUNCH_PARAM_*
_MOST_THREADS = (1 << 32) - 1


class HipDriver(NativeDriver):
    names = {
        "cuThreadExchangeStreamCaptureMode": "hipThreadExchangeStreamCaptureMode",
        "cuModuleLoadData": "hipModuleLoadData",
        "cuModuleGetFunction": "hipModuleGetFunction",
        "cuMemsetD8Async": "hipMemsetD8Async",
        "cuStreamGetCaptureInfo_v2": "hipStreamGetCaptureInfo_v2",
        "cuMemAlloc_v2": "hipMalloc",
        "cuStreamCreate": "hipStreamCreateWithFlags",
        "cuStreamSynchronize": "hipStreamSynchronize",
        "cuStreamDestroy_v2": "hipStreamDestroy",
        "cuUserObjectCreate": "hipUserObjectCreate",
        "cuGraphRetainUserObject": "hipGraphRetainUserObject",
    }

    def __init__(self, index: int, library: str | None = None) -> None:
        super().__init__(ctypes.CDLL(library or loaded_runtime()), index)
        self.library.hipGetErrorString.restype = c_char_p

    def describe(self, status: int) -> str:
        # HIP remembers the error, and torch would report it again after its own next launch.
        self.library.hipGetLastError()
        return f"{self.library.hipGetErrorString(status).decode()} ({status})"

    def launcher(self, image: bytes, launch: Launch, grid: Sequence[int], arguments: bytearray) -> Launcher:
        entry, block = launch.source.entry, (*launch.block, 1, 1)[:3]
        if launch.cluster:
            raise DriverError(f"{entry}: AMD GPUs have no clusters")
        if max(blocks * threads for blocks, threads in zip(grid, block, strict=True)) > _MOST_THREADS:
            raise DriverError(f"{entry}: a grid of {tuple(grid)} blocks has over 2^32 threads on one axis")
        head = (self.function(image, entry), *grid, *block, launch.shared)
        pinned, size = (c_char * len(arguments)).from_buffer(arguments), c_size_t(len(arguments))
        extra = (c_void_p * 5)(_BUFFER_POINTER, addressof(pinned), _BUFFER_SIZE, addressof(size), _END)
        extra.held = (pinned, size)  # type: ignore[attr-defined]  # they must live as long as these addresses
        start = self.library.hipModuleLaunchKernel

        def run(stream: int) -> None:
            if status := start(*head, c_void_p(stream), None, extra):
                self.check(status, f"launching {entry}")

        return run


def loaded_runtime() -> str:
    """ROCm builds of torch carry their own HIP runtime, and a second copy would not know its streams."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        if "/libamdhip64" in line:
            return line[line.index("/") :]
    raise DriverError("torch has loaded no HIP runtime")
