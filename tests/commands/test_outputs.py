"""What the commands do with the files that they are told to write, and with the first things users type."""

import os
from pathlib import Path

import pytest

import kernelpool as kp
from kernelpool.files import write_atomically

PACK = Path(__file__).parents[1] / "core/stored/0.1.0/gfx942.pack"
WRITERS = [
    ("winners", "export", "-o"),
    ("tune", "example", "-o"),
    ("bench", "example", "--html"),
    ("report", "example", "-o"),
]


@pytest.mark.parametrize("arguments", WRITERS, ids=lambda arguments: arguments[0])
def test_an_output_never_replaces_a_file_of_another_kind(command, tmp_path, arguments):
    (shapes := tmp_path / "shapes.csv").write_text(text := "op,sizes\ngemm,m=1 n=2 k=3\n")
    assert str(shapes) in command(*arguments, shapes, fails=True).stderr
    assert shapes.read_text() == text


def test_a_place_that_cannot_be_written_is_named(command, tmp_path):
    for path, cause in ((tmp_path / "absent" / "w.csv", "cannot be written"), (tmp_path, "is a folder")):
        assert f"{path} {cause}" in command("winners", "export", "-o", path, fails=True).stderr
    with pytest.raises(FileNotFoundError) as caught:
        write_atomically(tmp_path / "absent" / "w.csv", b"")
    assert caught.value.filename == str(tmp_path / "absent" / "w.csv")


def test_a_link_and_a_mode_are_kept(tmp_path):
    (real := tmp_path / "real").touch(0o600)
    (link := tmp_path / "link").symlink_to(real)
    write_atomically(link, b"new")
    assert (link.is_symlink(), real.read_bytes(), real.stat().st_mode & 0o777) == (True, b"new", 0o600)
    assert sorted(tmp_path.iterdir()) == [link, real]


def test_a_pipe_is_written_to_and_not_replaced(command, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        command("winners", "export", "-o", pipe)
        assert reader.read().startswith("format,target,") and pipe.is_fifo()


def test_a_listed_time_of_zero_is_refused_before_anything_is_timed(command, tmp_path):
    header = "op,sizes,best_peer,best_peer_us,torch_peer,torch_us"
    (listed := tmp_path / "listed.csv").write_text(f"{header}\ngemm,m=1 n=2 k=3,a,1.5,blas,0\n")
    message = command("bench", "example", "--listed", listed, fails=True).stderr
    assert message == f"kernelpool: {listed}:2: best_peer_us and torch_us must both be above 0\n"


def test_a_missing_input_is_named_plainly(command):
    message = command("winners", "import", "absent.csv", fails=True).stderr
    assert message == "kernelpool: absent.csv: No such file or directory\n"


@pytest.mark.parametrize("arguments", [("--help",), ("winners", "list"), ("pack", "list", PACK)])
def test_a_command_that_only_reads_does_not_wait_for_torch(command, monkeypatch, arguments):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    imported = command(*arguments).stderr
    assert " typer\n" in imported and " torch\n" not in imported


def test_version_and_help(command):
    assert command("--version").stdout == f"kernelpool {kp.__version__}\n"
    assert "the hardware's floor." in " ".join(command("-h").stdout.split())
