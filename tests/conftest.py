import os
import subprocess
import sys
from pathlib import Path

import pytest

from kernelpool.errors import BuildError

SOURCE = Path(__file__).parents[1] / "src"
BINARIES = "binaries-v1"


# Triton 3.8 refuses a view of shared memory that is smaller than its source; the README states the limit.
REFUSED_BY_TRITON_3_8 = (
    "test_every_family_builds[moe-sm_90]",
    "test_the_compiler_keeps_what_the_kernel_relies_on[blockscale-b=2-tiling6]",
)


def pytest_collection_modifyitems(items):
    for item in (item for item in items if item.name in REFUSED_BY_TRITON_3_8):
        import triton

        is_refused = triton.__version__.startswith("3.8.")
        item.add_marker(pytest.mark.xfail(is_refused, reason="Triton 3.8", raises=BuildError, strict=True))
    marked = [item for item in items if item.get_closest_marker("gpu")]
    if marked:
        import torch

        for item in marked if not torch.cuda.is_available() else ():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(scope="session")
def binary_cache(tmp_path_factory):
    """Compiling is slow, so tests share binaries: those under KERNELPOOL_HOME, where that is set."""
    folder = Path(os.environ.get("KERNELPOOL_HOME") or tmp_path_factory.mktemp("shared")) / BINARIES
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@pytest.fixture(autouse=True)
def home(tmp_path_factory, binary_cache, monkeypatch):
    """Every test starts with no winners, no plans and no foreign kernels."""
    folder = tmp_path_factory.mktemp("home")
    (folder / BINARIES).symlink_to(binary_cache)
    monkeypatch.setenv("KERNELPOOL_HOME", str(folder))
    monkeypatch.setenv("PYTHONPATH", str(SOURCE), prepend=os.pathsep)
    yield folder
    if settings := sys.modules.get("kernelpool.runtime.settings"):
        settings.forget_plans()
    if catalogue := sys.modules.get("kernelpool.runtime.catalogue"):
        catalogue._foreign.clear()


@pytest.fixture
def command():
    """Runs `kernelpool` in a new process."""

    def run(*arguments, fails=False):
        done = subprocess.run(
            [sys.executable, "-m", "kernelpool", *map(str, arguments)], capture_output=True, text=True
        )
        assert bool(done.returncode) == fails and "Traceback" not in done.stderr, done.stderr
        return done

    return run
