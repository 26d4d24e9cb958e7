import pytest

import kernelpool as kp


@pytest.fixture(params=["cpu", "emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    """The device for a test's tensors. The emulator takes CPU tensors."""
    if request.param != "emulator":
        yield request.param
        return
    pytest.importorskip("rocm")
    with kp.emulate("gfx942"):
        yield "cpu"
