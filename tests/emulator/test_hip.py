"""The real HIP binding against a stand-in library, compiled with the HIP headers that Triton ships."""

import contextlib
import ctypes
import dataclasses
import gc
import shutil
import subprocess
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from pathlib import Path

import pytest
import torch
import triton

from kernelpool.emulator import DEFAULT_BUDGET
from kernelpool.emulator.launch import Function, Geometry
from kernelpool.emulator.memory import Buffer
from kernelpool.errors import DriverError
from kernelpool.isa import codeobject
from kernelpool.manifest import Launch, Source
from kernelpool.problem import parse_problem
from kernelpool.runtime import catalogue
from kernelpool.runtime.amd_identity import target_named
from kernelpool.runtime.choose import built_for
from kernelpool.runtime.device import Device
from kernelpool.runtime.hip import HipDriver, loaded_runtime
from kernelpool.tuner.gate import Gate

STREAM = 0x7A5B_0000_1230  # too wide for the C int that ctypes makes of a bare number
ON_LAUNCH = CFUNCTYPE(None, c_void_p, c_char_p, POINTER(c_uint), c_void_p, c_void_p, c_size_t)
IMAGE = b"\x7fELF\0 and more"
LAUNCH = Launch(Source("binary", "", "kernel"), (), (), block=(64, 2), shared=4096)

pytestmark = pytest.mark.skipif(torch.version.hip is not None, reason="the real HIP runtime is loaded")


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    path, headers = tmp_path_factory.mktemp("hip") / "libamdhip64.so", Path(triton.__file__).parent
    flags = ["-shared", "-fPIC", "-D__HIP_PLATFORM_AMD__", f"-I{headers}/backends/amd/include"]
    subprocess.run(["cc", *flags, Path(__file__).with_name("hip_stand_in.c"), "-o", path], check=True)
    library = ctypes.CDLL(str(path))
    library.begin_capture.restype = c_void_p
    return library


@pytest.fixture
def driver(library, monkeypatch):
    """Found as it would be in a ROCm process, with torch's side of the device stood in for too."""
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: STREAM, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_isCurrentStreamCapturing", lambda: True, raising=False)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    assert loaded_runtime() == library._name
    return HipDriver(0)


def variable(library, name):
    return c_int.in_dll(library, name).value


@contextlib.contextmanager
def launches_go_to(library, function):
    callback = ON_LAUNCH(function)
    c_void_p.in_dll(library, "on_launch").value = ctypes.cast(callback, c_void_p).value
    yield


@contextlib.contextmanager
def capture(library, number):
    yield c_void_p(library.begin_capture(c_uint64(number)))
    assert library.end_capture(), "the capture mode was not put back"


def test_a_launch_passes_what_the_buffer_holds_at_that_moment(library, driver):
    seen, arguments, loaded = [], bytearray(b"12345678"), variable(library, "modules_loaded")

    def record(image, name, sizes, stream, buffer, size):
        seen.append(
            (ctypes.string_at(image, len(IMAGE)), name, sizes[:7], stream, ctypes.string_at(buffer, size))
        )

    with capture(library, 1):
        start = driver.launcher(bytes(bytearray(IMAGE)), LAUNCH, (3, 4, 5), arguments)
    driver.launcher(IMAGE, LAUNCH, (1, 1, 1), bytearray(8))
    gc.collect()
    with launches_go_to(library, record):
        start(driver.current_stream())
        arguments[:2] = b"ab"
        start(0)
    fixed = IMAGE, b"kernel", [3, 4, 5, 64, 2, 1, 4096]
    assert seen == [(*fixed, STREAM, b"12345678"), (*fixed, None, b"ab345678")]
    assert variable(library, "modules_loaded") == loaded + 1


def test_a_split_gemm_goes_through_hip_and_passes_the_gate(library, driver):
    target, problem = target_named("gfx942"), parse_problem("gemm", "m=5 n=72 k=2048")
    kernel = next(kernel for kernel in catalogue.members("skinny", problem, target) if kernel.workspace)
    built, everything = built_for(kernel, target), Buffer("the process", 4096, 1 << 47)

    def emulate(image, name, sizes, stream, buffer, size):
        code = codeobject.parse(ctypes.string_at(image, len(built.images[0])))
        geometry, arguments = Geometry(sizes[:3], sizes[3:6], sizes[6]), ctypes.string_at(buffer, size)
        Function(code, name.decode()).launch(geometry, arguments, [everything], DEFAULT_BUDGET)

    with launches_go_to(library, emulate):
        Gate(problem, Device(target, torch.device("cpu"), driver), seed=0).check(kernel, built)


def test_zeroing(driver):
    data = torch.ones(16, dtype=torch.uint8)
    driver.zero(data.data_ptr() + 3, 10, STREAM)
    assert data.tolist() == [1] * 3 + [0] * 10 + [1] * 3


def test_counters_belong_to_a_graph_until_it_is_destroyed(library, driver):
    eager = driver.kept_zero(100, STREAM)
    assert eager == driver.kept_zero(100, STREAM) != driver.kept_zero(100, 0)
    with capture(library, 0) as first_graph:
        first = driver.kept_zero(100, STREAM)
    with capture(library, 1 << 40):
        second = driver.kept_zero(100, STREAM)
    assert len({eager, first, second}) == 3
    assert ctypes.string_at(first, 100) == bytes(100) and variable(library, "streams_alive") == 0
    library.destroy_graph(first_graph)
    with capture(library, 2):
        assert driver.kept_zero(100, STREAM) == first


def test_errors_are_named_and_not_left_for_torch_to_find(library, driver):
    with pytest.raises(DriverError, match=r"hipModuleLoadData: invalid image \(200\)"):
        driver.launcher(b"junk", LAUNCH, (1, 1, 1), bytearray(8))
    start = driver.launcher(IMAGE, dataclasses.replace(LAUNCH, block=(2048,)), (1, 1, 1), bytearray(8))
    with pytest.raises(DriverError, match="launching kernel: invalid argument"):
        start(STREAM)
    assert variable(library, "last_error") == 0


def test_launches_that_hip_cannot_make_are_refused(driver):
    with pytest.raises(DriverError, match="threads on one axis"):
        driver.launcher(IMAGE, LAUNCH, (1 << 26, 1, 1), bytearray(8))
    with pytest.raises(DriverError, match="no clusters"):
        driver.launcher(IMAGE, dataclasses.replace(LAUNCH, cluster=(2,)), (2, 1, 1), bytearray(8))
