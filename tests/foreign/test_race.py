"""`isa race` with no GPU for the target, and the verdict that a GPU's times get."""

import dataclasses
import json
from pathlib import Path

import pytest
import torch

import kernelpool as kp
from kernelpool.build import build
from kernelpool.errors import KernelpoolError
from kernelpool.foreign import files
from kernelpool.foreign.edit import verdict, with_edit

SHAPE = ("--shape", "m=3 n=70 k=34 dtype=fp32")


def test_a_binary_s_edit_is_checked_on_the_emulator(cli, edit):
    cli("isa", "asm", "dots.s", "-o", "theirs.co")
    assert "no manifest" in cli("isa", "race", "theirs.co", "dots.s", fails=True)
    manifest = Path("dots.s").read_text().split("\n\n")[0].partition(";\n")[2].replace("; ", "")
    Path("theirs.yaml").write_text(f"{manifest}\nsource: theirs.co")
    cli("isa", "disasm", "theirs.co", "-o", "edit.s")

    edit("edit.s", "next:", "next:\ns_setprio 1")
    printed = cli("isa", "race", "theirs.co", "edit.s", *SHAPE, "--kernel", 1)
    assert "no launch 2" in cli("isa", "race", "theirs.co", "edit.s", "--kernel", 2, fails=True)
    assert "the same bits; not timed" in printed and "nothing was timed" in printed
    edit("edit.s", "v3, v4, v6", "v3, v9, v9", "v3, v5, v7", "v3, v4, v6", "v3, v9, v9", "v3, v5, v7")
    assert "rounded differently" in cli("isa", "race", "theirs.co", "edit.s", *SHAPE)
    edit("edit.s", "v3, v4, v6", "v3, v4, v7")
    assert "edited kernel is wrong" in cli(
        "isa", "race", "theirs.co", "edit.s", *SHAPE, "--enter", "mine", fails=True
    )
    assert json.loads(cli("kernel", "list", "--foreign", "--json")) == []


def test_the_edit_of_a_built_in_kernel_enters_the_pool(cli, edit):
    cli("isa", "disasm", "gemm.tiled", "--target", "gfx942", "-o", "edit.s")
    edit("edit.s", "s_barrier\n", "s_barrier\ns_setprio 1\n")
    assert "is in the pool" in cli(
        "isa", "race", "gemm.tiled", "edit.s", "--shape", "m=5 n=72 k=80 bias=1", "--enter", "mine"
    )
    assert "will not do" in cli("isa", "race", "gemm.tiled", "edit.s", "--enter", "mine", fails=True)
    x, w, bias = (torch.randint(-2, 3, shape).bfloat16() for shape in ((9, 48), (40, 48), (40,)))
    with kp.emulate("gfx942"), kp.force("mine"):
        assert torch.equal(kp.gemm(x, w, bias), x @ w.T + bias)


def test_an_edit_replaces_only_one_of_two_binaries_that_share_a_name(edit):
    edit("dots.s", "next:", "next:\ns_setprio 1", to="other.s")
    first, second = (files.load(Path(name))[0] for name in ("dots.s", "other.s"))
    both = dataclasses.replace(first, launches=(*first.launches, *second.launches))
    edit("other.s", "s_setprio 1", "s_setprio 2", to="edit.s")
    arguments = build(both, "gfx942"), both, Path("edit.s"), "gfx942", "mine"
    with pytest.raises(KernelpoolError, match=r"launches 1 and 2 .* are different binaries called dots"):
        with_edit(*arguments)
    rival = with_edit(*arguments, among=[1])
    assert [Path(launch.source.path).name for launch in rival.launches] == ["dots.s", "edit.s"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_nvidia_code_is_not_emulated(cli):
    assert "nothing was run" in cli("isa", "race", "dots.ptx", "dots.ptx", fails=True)


@pytest.mark.parametrize(
    ("edited", "expected"),
    [((9, 9.5), "faster"), ((11, 12), "slower"), ((9, 9.9), "within"), ((9, 11), "within")],
)
def test_a_difference_must_hold_in_both_runs(edited, expected):
    assert verdict([{"original": 10, "edited": us} for us in edited]).startswith(expected)
