"""The CUDA driver. Structs and constants are those of cuda.h."""

import ctypes
import math
from collections.abc import Callable, Sequence
from ctypes import addressof, byref, c_char, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p

from kernelpool.manifest import Launch, TensorMap
from kernelpool.manifest.arguments import TENSOR_MAP_BYTES
from kernelpool.problem import DTYPE_BYTES
from kernelpool.runtime.driver import Launcher
from kernelpool.runtime.native import NativeDriver

_MAX_DYNAMIC_SHARED, _NON_PORTABLE_CLUSTER = 8, 14  # CUfunction_attribute
_CLUSTER_DIMENSION, _PROGRAMMATIC_SERIALIZATION = 4, 6  # CUlaunchAttributeID
PORTABLE_CLUSTER_BLOCKS = 8
_TENSOR_MAP_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}  # by size: a copy needs no more than an unsigned type
_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
_NO_INTERLEAVE, _L2_PROMOTION_256B, _ZEROS_OUT_OF_BOUNDS = 0, 3, 0


class _Attribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_uint * 16))


class _Config(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", c_uint),
    )


class CudaDriver(NativeDriver):
    def __init__(self, index: int) -> None:
        super().__init__(ctypes.CDLL("libcuda.so.1"), index)
        self._shared_allowed: dict[int | None, int] = {}

    def describe(self, status: int) -> str:
        text = c_char_p()
        self.library.cuGetErrorString(status, byref(text))
        return f"{(text.value or b'unknown error').decode()} ({status})"

    def make_current(self) -> None:
        context, device = c_void_p(), c_int()
        self.call("cuCtxGetCurrent", byref(context))
        if not context:
            self.call("cuDeviceGet", byref(device), self.index)
            self.call("cuDevicePrimaryCtxRetain", byref(context), device)
            self.call("cuCtxSetCurrent", context)

    def launcher(self, image: bytes, launch: Launch, grid: Sequence[int], arguments: bytearray) -> Launcher:
        function = self.function(image, launch.source.entry)
        with self._lock, self.outside_capture():
            if launch.shared > self._shared_allowed.get(function.value, 0):
                self.call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED, launch.shared)
                self._shared_allowed[function.value] = launch.shared
            if math.prod(launch.cluster) > PORTABLE_CLUSTER_BLOCKS:
                self.call("cuFuncSetAttribute", function, _NON_PORTABLE_CLUSTER, 1)
            offsets = self._parameter_offsets(function)
        wanted = [(_CLUSTER_DIMENSION, 0, _three(launch.cluster))] if launch.cluster else []
        wanted += [(_PROGRAMMATIC_SERIALIZATION, 0, (1,))] if launch.dependent else []
        attributes = (_Attribute * len(wanted))(*(_Attribute(*attribute) for attribute in wanted))
        config = _Config(_three(grid), _three(launch.block), launch.shared, None, attributes, len(wanted))
        pinned = (c_char * len(arguments)).from_buffer(arguments)
        parameters = (c_void_p * len(offsets))(*(addressof(pinned) + offset for offset in offsets))
        parameters.buffer = pinned  # type: ignore[attr-defined]  # it must live as long as these addresses
        start, reference = self.library.cuLaunchKernelEx, byref(config)

        def run(stream: int) -> None:
            config.stream = stream
            if status := start(reference, function, parameters, None):
                self.check(status, f"launching {launch.source.entry}")

        return run

    def tensor_map_encoder(
        self, tensor_map: TensorMap, shape: Sequence[int], strides: Sequence[int], im2col: Sequence[int] = ()
    ) -> Callable[[int], bytes]:
        rank, item = len(shape), DTYPE_BYTES[tensor_map.dtype]
        extent = (
            (c_uint64 * rank)(*reversed(shape)),
            (c_uint64 * rank)(*(step * item for step in reversed(strides))),
        )
        box, mode = tensor_map.box[::-1], "Im2col" if im2col else "Tiled"
        walk: tuple[object, ...] = ((c_uint * rank)(*box), (c_uint * rank)(*[1] * rank))
        if im2col:
            lower, upper, steps = (im2col[first : first + 2][::-1] for first in (0, 2, 4))
            walk = ((c_int * 2)(*lower), (c_int * 2)(*upper), *box[:2], (c_uint * 4)(1, *steps, 1))
        modes = (_NO_INTERLEAVE, _SWIZZLES[tensor_map.swizzle], _L2_PROMOTION_256B, _ZEROS_OUT_OF_BOUNDS)
        room = ctypes.create_string_buffer(2 * TENSOR_MAP_BYTES)
        start = -addressof(room) % TENSOR_MAP_BYTES
        head = (byref(room, start), _TENSOR_MAP_TYPES[item], rank)

        def encode(address: int) -> bytes:
            self.call(f"cuTensorMapEncode{mode}", *head, c_void_p(address), *extent, *walk, *modes)
            return room.raw[start : start + TENSOR_MAP_BYTES]

        return encode

    def _parameter_offsets(self, function: c_void_p) -> list[int]:
        offsets: list[int] = []
        offset, size = c_size_t(), c_size_t()
        while not self.library.cuFuncGetParamInfo(
            function, c_size_t(len(offsets)), byref(offset), byref(size)
        ):
            offsets.append(offset.value)
        return offsets


def _three(sizes: Sequence[int]) -> tuple[int, ...]:
    return (*sizes, 1, 1)[:3]
