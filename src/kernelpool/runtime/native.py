"""What the CUDA and HIP drivers share. Their calls differ in little but name."""

import collections
import contextlib
import ctypes
import functools
import threading
from collections.abc import Iterator, Mapping
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from typing import Any, ClassVar

import torch

from kernelpool.errors import DriverError
from kernelpool.runtime.driver import Driver

_RELAXED_CAPTURE = 2
_CAPTURE_IS_ACTIVE = 1
_NON_BLOCKING = _NO_DESTRUCTOR_SYNC = _MOVE_OWNERSHIP = 1
_SMALLEST_BLOCK = 4096
_libc = ctypes.CDLL(None)
_Semaphore = c_uint64 * 4  # sem_t


class NativeDriver(Driver):
    # CUDA's name for each call that this class makes, to the vendor's own where it differs.
    names: ClassVar[Mapping[str, str]] = {}

    def __init__(self, library: ctypes.CDLL, index: int) -> None:
        self.library, self.index = library, index
        self.current_stream = functools.partial(torch._C._cuda_getCurrentRawStream, index)  # type: ignore[method-assign]
        self._functions: dict[tuple[bytes, str], c_void_p] = {}
        self._blocks: dict[tuple[int, int, int], int] = {}  # by size, stream and capture
        self._lent: collections.deque[tuple[Any, tuple[int, int, int]]] = collections.deque()
        self._spare: dict[int, list[int]] = collections.defaultdict(list)
        self._lock = threading.Lock()

    def describe(self, status: int) -> str:
        raise NotImplementedError

    def make_current(self) -> None:
        """Give this thread the device's context, if it has none yet."""

    def check(self, status: int, doing: str) -> None:
        if status:
            raise DriverError(f"{doing}: {self.describe(status)}")

    def call(self, name: str, *arguments: object) -> None:
        name = self.names.get(name, name)
        self.check(getattr(self.library, name)(*arguments), name)

    @contextlib.contextmanager
    def outside_capture(self) -> Iterator[None]:
        with torch.cuda.device(self.index):
            self.make_current()
            mode = c_int(_RELAXED_CAPTURE)
            self.call("cuThreadExchangeStreamCaptureMode", byref(mode))
            try:
                yield
            finally:
                self.call("cuThreadExchangeStreamCaptureMode", byref(mode))

    def function(self, image: bytes, entry: str) -> c_void_p:
        """Modules stay loaded for good, since a graph may hold their functions."""
        with self._lock, self.outside_capture():
            if (image, entry) not in self._functions:
                module, function = c_void_p(), c_void_p()
                self.call("cuModuleLoadData", byref(module), image)
                self.call("cuModuleGetFunction", byref(function), module, entry.encode())
                self._functions[image, entry] = function
            return self._functions[image, entry]

    def zero(self, address: int, size: int, stream: int) -> None:
        self.call("cuMemsetD8Async", c_void_p(address), 0, c_size_t(size), c_void_p(stream))

    def kept_zero(self, size: int, stream: int) -> int:
        # The default stream cannot be captured.
        capture, graph = (
            self._capture(stream) if stream and torch._C._cuda_isCurrentStreamCapturing() else (0, None)
        )
        key = (max(1 << (size - 1).bit_length(), _SMALLEST_BLOCK), stream, capture)
        if key not in self._blocks:
            with self._lock, self.outside_capture():
                self._reclaim()
                spare = self._spare[key[0]]
                self._blocks.setdefault(key, spare.pop() if spare else self._new_zeros(key[0]))
                if graph:
                    self._lend(key, graph)
        return self._blocks[key]

    def _capture(self, stream: int) -> tuple[int, c_void_p | None]:
        status, capture, graph = c_int(), c_uint64(), c_void_p()
        found = byref(status), byref(capture), byref(graph)
        self.call("cuStreamGetCaptureInfo_v2", c_void_p(stream), *found, None, None)
        return (capture.value + 1, graph) if status.value == _CAPTURE_IS_ACTIVE else (0, None)

    def _new_zeros(self, size: int) -> int:
        """Not torch's memory, which under capture is the graph's and would be zeroed only by a replay."""
        address, stream = c_void_p(), c_void_p()
        self.call("cuMemAlloc_v2", byref(address), c_size_t(size))
        self.call("cuStreamCreate", byref(stream), _NON_BLOCKING)
        self.zero(address.value or 0, size, stream.value or 0)
        self.call("cuStreamSynchronize", stream)
        self.call("cuStreamDestroy_v2", stream)
        return address.value or 0

    def _lend(self, key: tuple[int, int, int], graph: c_void_p) -> None:
        """The driver posts a semaphore once the graph and its last replay are gone.

        A Python callback could deadlock on the interpreter's lock, or outlive the interpreter.
        """
        _libc.malloc.restype = c_void_p
        semaphore, holder = c_void_p(_libc.malloc(ctypes.sizeof(_Semaphore))), c_void_p()
        _libc.sem_init(semaphore, 0, 0)
        self.call("cuUserObjectCreate", byref(holder), semaphore, _libc.sem_post, 1, _NO_DESTRUCTOR_SYNC)
        self.call("cuGraphRetainUserObject", graph, holder, 1, _MOVE_OWNERSHIP)
        self._lent.append((semaphore, key))

    def _reclaim(self) -> None:
        # Two at a time keeps up with lending, at a cost that does not grow with the number of live graphs.
        for _ in range(min(2, len(self._lent))):
            semaphore, key = self._lent.popleft()
            if _libc.sem_trywait(semaphore):
                self._lent.append((semaphore, key))
            else:
                _libc.free(semaphore)
                self._spare[key[0]].append(self._blocks.pop(key))
