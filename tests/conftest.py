import os
import subprocess
import sys
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[1] / "src"
BINARIES = "binaries-v1"


def pytest_collection_modifyitems(items):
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


@pytest.fixture(autouse=True)
def returned_gpu_memory():
    """Several processes share one GPU, and some tests take many GiB of it."""
    yield
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()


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
