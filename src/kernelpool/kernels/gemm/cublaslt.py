"""cuBLASLt, with its descriptors and algorithm chosen once. Torch does that anew on every call.

Constants are those of cublasLt.h. Its matrices are column-major, so it computes the output's transpose.
"""

import ctypes
import functools
import weakref
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_uint64, c_void_p, sizeof
from typing import Any

import torch

from kernelpool.errors import DriverError
from kernelpool.kernels.common.describe import vectorisable
from kernelpool.manifest import LibraryCall
from kernelpool.manifest.expression import Facts
from kernelpool.manifest.matcher import first_unmet

_TYPES = {"fp32": 0, "fp16": 2, "bf16": 14}
_COMPUTE_IN_FP32 = 68
_TRANSPOSES = {"w": 3, "x": 4}
_EPILOGUE, _ADD_BIAS, _BIAS_POINTER = 7, 4, 8
_BATCH_COUNT, _BATCH_STRIDE = 5, 6
_WORKSPACE_LIMIT, _REDUCTIONS, _ALIGNMENTS = 1, 3, range(5, 9)
_PARTS_STAY_FP32 = 2  # the other ways to split K round each part to the output's type
_ALIGNMENT = 16


class _Algorithm(ctypes.Structure):
    _fields_ = (("opaque", c_uint64 * 8), ("workspace_bytes", c_size_t), ("rest", c_int * 6))


class _Descriptor(c_void_p):
    """One of the library's objects, which lives as long as this does."""

    def __init__(self, kind: str, *arguments: Any) -> None:
        _call(f"cublasLt{kind}Create", byref(self), *arguments)
        self.kind = kind
        weakref.finalize(self, _call, f"cublasLt{kind}Destroy", c_void_p(self.value))

    def set(self, attribute: int, value: Any) -> None:
        _call(f"cublasLt{self.kind}SetAttribute", self, attribute, byref(value), c_size_t(sizeof(value)))


def bind(workspace_limit: int, rank: int, facts: Facts) -> LibraryCall | None:
    """The algorithm of that rank in the library's own estimate, if it has any for such a call."""
    if first_unmet(_conditions(facts), facts):
        return None
    product = _Descriptor("MatmulDesc", _COMPUTE_IN_FP32, _TYPES["fp32"])
    for name, attribute in _TRANSPOSES.items():
        product.set(attribute, c_int(_is_row_major(name, facts) == (name == "w")))
    if has_bias := facts["bias"]:
        product.set(_EPILOGUE, c_int(_ADD_BIAS))
        product.set(_BIAS_POINTER, c_void_p(_ALIGNMENT))  # the search reads only its alignment
    of_w, of_x, of_out = (_layout(name, facts) for name in ("w", "x", "out"))
    handle = _handle(torch.cuda.current_device())
    if not (algorithms := _search(handle, product, (of_w, of_x, of_out, of_out), workspace_limit, rank + 1)):
        return None

    algorithm, addresses, stream = algorithms[-1], (c_uint64 * 5)(), c_void_p()
    x, w, bias, out, workspace = (c_void_p.from_buffer(addresses, 8 * slot) for slot in range(5))
    inputs = (byref(c_float(1)), w, of_w, x, of_x, byref(c_float(0)), out, of_out)
    room = (workspace, c_size_t(algorithm.workspace_bytes))
    arguments = (handle, product, *inputs, out, of_out, byref(algorithm), *room, stream)
    multiply = functools.partial(_library().cublasLtMatmul, *arguments)
    bias_arguments = (product, _BIAS_POINTER, byref(bias), c_size_t(sizeof(bias)))
    set_bias = functools.partial(_library().cublasLtMatmulDescSetAttribute, *bias_arguments)

    def start(on_stream: int) -> None:
        stream.value = on_stream
        if status := (has_bias and set_bias()) or multiply():
            _check(status, "cublasLtMatmul")

    return LibraryCall(start, addresses, algorithm.workspace_bytes)


def _conditions(facts: Facts) -> list[str]:
    """Torch's switches decide how fp32 is multiplied, so that is left to torch."""
    needs = ["vendor == 'nvidia'", "dtype in ('bf16', 'fp16')", "max(b, m, n, k) < 1 << 31"]
    needs += ["not bias or (out.dtype == dtype and bias.align == 16 and bias.stride0 == 1)"]
    needs += [*vectorisable("out", "bf16", 3), "out.stride1 >= n"]
    for name in _TRANSPOSES:
        inner, outer = _axes(name, facts)
        needs += [f"{name}.align == 16", f"{name}.stride{inner} == 1", f"{name}.stride0 % 8 == 0"]
        needs += [f"{name}.stride{outer} % 8 == 0", f"{name}.stride{outer} >= {name}.size{inner}"]
    return needs


def _is_row_major(name: str, facts: Facts) -> bool:
    return bool(facts[f"{name}.stride2"] == 1)


def _axes(name: str, facts: Facts) -> tuple[int, int]:
    """The inner and the outer."""
    return (2, 1) if _is_row_major(name, facts) else (1, 2)


def _layout(name: str, facts: Facts) -> _Descriptor:
    inner, outer = _axes(name, facts)
    extent = (
        c_uint64(facts[f"{name}.{fact}"]) for fact in (f"size{inner}", f"size{outer}", f"stride{outer}")
    )
    layout = _Descriptor("MatrixLayout", _TYPES[facts[f"{name}.dtype"]], *extent)
    if facts["b"] > 1:
        layout.set(_BATCH_COUNT, c_int(facts["b"]))
        layout.set(_BATCH_STRIDE, c_int64(facts[f"{name}.stride0"]))
    return layout


def _search(
    handle: c_void_p, product: _Descriptor, layouts: tuple[_Descriptor, ...], workspace_limit: int, most: int
) -> list[_Algorithm]:
    preference = _Descriptor("MatmulPreference")
    preference.set(_WORKSPACE_LIMIT, c_uint64(workspace_limit))
    preference.set(_REDUCTIONS, c_int(_PARTS_STAY_FP32))
    for attribute in _ALIGNMENTS:
        preference.set(attribute, c_int(_ALIGNMENT))
    found, count = (_Algorithm * most)(), c_int()
    search = _library().cublasLtMatmulAlgoGetHeuristic
    is_refused = search(handle, product, *layouts, preference, most, found, byref(count))
    return [] if is_refused else list(found[: count.value])


@functools.cache
def _handle(device_index: int) -> c_void_p:
    """For the current device."""
    _call("cublasLtCreate", byref(handle := c_void_p()))
    return handle


@functools.cache
def _library() -> ctypes.CDLL:
    """The copy that torch has loaded."""
    library = ctypes.CDLL(f"libcublasLt.so.{str(torch.version.cuda).partition('.')[0]}")
    library.cublasLtGetStatusString.restype = ctypes.c_char_p
    return library


def _call(name: str, *arguments: Any) -> None:
    _check(getattr(_library(), name)(*arguments), name)


def _check(status: int, doing: str) -> None:
    if status:
        raise DriverError(f"{doing}: {_library().cublasLtGetStatusString(status).decode()} ({status})")
