import shutil
import sys
from pathlib import Path

import pytest

from kernelpool.cli import main
from kernelpool.runtime import catalogue

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """A working folder with a copy of each example, and nothing discovered yet."""
    for name in ("kernels", "prebuilt"):
        shutil.copytree(EXAMPLES / name, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("KERNELPOOL_PATH", raising=False)
    return tmp_path


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs `kernelpool ...` in this process, and gives all that it printed."""

    def run(*arguments, fails=False):
        monkeypatch.setattr(sys, "argv", ["kernelpool", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        catalogue._discovered.clear()  # as a new process would
        status = stop.value.code
        printed = "".join(capsys.readouterr()) + (status if isinstance(status, str) else "")
        assert bool(status) == fails, printed
        return printed

    return run


@pytest.fixture
def edit():
    """Replaces text in a file, pair by pair."""

    def replace(name, *pairs, to=None):
        text = Path(name).read_text()
        for old, new in zip(pairs[::2], pairs[1::2], strict=True):
            assert old in text
            text = text.replace(old, new)
        Path(to or name).write_text(text)

    return replace


@pytest.fixture
def cubin(folder):
    """examples/prebuilt/padded.cu, built for an architecture."""

    def build(arch):
        from kernelpool.build.languages import cuda
        from kernelpool.manifest import Launch, Source

        launch = Launch(Source("cuda", "padded.cu", ""), (), ())
        Path("padded.cubin").write_bytes(cuda.compile_launch(launch, None, arch).image)

    return build
