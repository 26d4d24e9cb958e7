"""Looking into, and branching off, the CUDA graph that a stream is capturing. Names are those of cuda.h."""

import contextlib
import ctypes
import math
from collections.abc import Iterator, Sequence
from ctypes import POINTER, byref, c_int, c_size_t, c_uint, c_uint64, c_void_p

from kernelpool.runtime.native import NativeDriver

_KERNEL_NODE = 0
_SET_CAPTURE_DEPENDENCIES = 1
_EdgeData = c_uint64


class _KernelNodeParams(ctypes.Structure):
    _fields_ = (
        ("function", c_void_p),
        ("grid", c_uint * 3),
        ("more", c_uint * 4),
        ("pointers", c_void_p * 4),
    )


class Capture:
    def __init__(self, driver: NativeDriver, stream: int) -> None:
        self._call, self._stream = driver.call, c_void_p(stream)

    def tail(self) -> list[int]:
        """The nodes that the next launch will wait for."""
        nodes, count = POINTER(c_void_p)(), c_size_t()
        found = byref(c_int()), None, None, byref(nodes), byref(count)
        self._call("cuStreamGetCaptureInfo_v2", self._stream, *found)
        return nodes[: count.value]

    def parents(self, node: int) -> list[int]:
        """Two at the most, which is enough to tell a chain from a join."""
        nodes, count = (c_void_p * 2)(), c_size_t(2)
        self._call("cuGraphNodeGetDependencies_v2", c_void_p(node), nodes, (_EdgeData * 2)(), byref(count))
        return [parent for parent in nodes if parent]

    def blocks(self, node: int) -> int | None:
        """None for a node that is not a kernel."""
        kind, parameters = c_int(), _KernelNodeParams()
        self._call("cuGraphNodeGetType", c_void_p(node), byref(kind))
        if kind.value != _KERNEL_NODE:
            return None
        self._call("cuGraphKernelNodeGetParams_v2", c_void_p(node), byref(parameters))
        return math.prod(parameters.grid)

    @contextlib.contextmanager
    def branch_after(self, nodes: Sequence[int]) -> Iterator[None]:
        """What is launched in here waits only for `nodes`, and only the end of the graph waits for it."""
        tail = self.tail()
        self._continue_from(nodes)
        try:
            yield
        finally:
            self._continue_from(tail)

    def _continue_from(self, nodes: Sequence[int]) -> None:
        array = (c_void_p * len(nodes))(*nodes)
        self._call(
            "cuStreamUpdateCaptureDependencies",
            self._stream,
            array,
            c_size_t(len(nodes)),
            _SET_CAPTURE_DEPENDENCIES,
        )
