"""The commands as a person runs them, on both vendors' binaries."""

import json
import random
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from isa.isa_samples import kernel_around

from kernelpool.isa import diff
from kernelpool.isa.listing import Line, listings
from kernelpool.isa.stats import loops

ROOT = Path(__file__).parents[2]


def test_the_manual_s_walkthrough(command):
    page = (ROOT / "docs" / "isa.md").read_text()
    steps = re.findall(r"^\$ (.*)\n((?:(?!\$ |```).*\n)*)", page.partition("\n## Reference")[0], re.MULTILINE)
    assert len(steps) > 8
    for step, shown in steps:
        if not step.startswith("kernelpool "):
            subprocess.run(step, shell=True, check=True)
            continue
        status, printed = command(*shlex.split(step)[1:])
        assert bool(status) == ("was not written" in shown), printed
        # The compiler chooses the registers and the numbers, and the manual leaves lines out.
        words = re.findall(r"\b[a-z]{4,}\b", shown)
        assert [word for word in words if word not in printed] == [], printed


@pytest.mark.parametrize("arch", ["gfx942", "gfx950", "gfx1201"])
def test_stats_agree_with_the_compiler(compiled, command, arch):
    Path("k.co").write_bytes(compiled(arch)["hsaco"])
    [report] = json.loads(command("isa", "stats", "k.co", "--json")[1])
    text = compiled(arch)["amdgcn"]
    assert report["mix"]["matrix"] == len(re.findall(r"\tv_(mfma|wmma)", text))
    assert report["mix"]["lds"] == text.count("\tds_")
    assert report["mix"]["total"] == len(re.findall(r"(?m)^\t[a-z]+_", text))
    assert report["registers_used"]["vgpr"] == int(re.search(r"; NumVgprs: (\d+)", text)[1])
    assert report["occupancy"]["waves"] == int(re.search(r"; Occupancy: (\d+)", text)[1])
    [loop] = report["loops"]
    assert 0 < loop["mix"]["matrix"] <= report["mix"]["matrix"]
    assert [argument["size"] for argument in report["arguments"]][:4] == [8, 8, 8, 4]
    [report] = json.loads(command("isa", "stats", "k.co", "--json", "--shared", 65536)[1])
    assert report["occupancy"]["limited_by"] == ["LDS"]


def test_diff_shows_the_edit_and_nothing_that_it_shifted(command):
    loop = "top:\nv_mov_b32 v1, 0\n{}s_cbranch_scc1 top\ns_cbranch_vccz {}\n"
    loop += "near:\ns_sleep 1\nfar:\ns_cbranch_execz near\ns_branch far"
    for name, parts in {"a": ("", "near"), "b": ("ds_read_b32 v2, v0\n", "near"), "c": ("", "far")}.items():
        Path(f"{name}.co").write_bytes(kernel_around(loop.format(*parts)))

    def changes(new):
        [difference] = json.loads(command("isa", "diff", "a.co", new, "--json")[1])
        return [line.partition(" 0x")[0] for line in difference["lines"] if line[0] in "+-"], difference[
            "changes"
        ]

    assert changes("b.co") == (
        ["+ ds_read_b32 v2, v0"],
        {"total": [7, 8], "lds": [0, 1], "vgpr used": [2, 3]},
    )
    assert changes("c.co") == (["- s_cbranch_vccz", "+ s_cbranch_vccz"], {})
    assert "the same" in command("isa", "diff", "a.co", "a.co")[1]


@pytest.mark.parametrize("seed", range(5))
def test_a_kernel_longer_than_the_window_gets_as_short_a_diff(monkeypatch, seed):
    generator = random.Random(seed)
    old = [str(generator.randrange(50)) for _ in range(3000)]
    new = list(old)
    for _ in range(30):
        place = generator.randrange(len(new))
        new[place : place + generator.randrange(20)] = ["new"] * generator.randrange(20)
    exact = diff._matches(old, new)
    monkeypatch.setattr(diff, "_WINDOW", 256)
    pieced = diff._matches(old, new)
    assert len(pieced) == len(exact)
    assert all(old[i] == new[j] for i, j in pieced)
    assert all(side == tuple(sorted(set(side))) for side in zip(*pieced, strict=True))
    assert diff._matches(old, ["other"] * 1000) == []


def test_diff_compares_every_kernel_of_one_name():
    first, second, edited = (listings(kernel_around(f"s_sleep {n}")) for n in range(3))
    assert [bool(each) for each in diff.compare(first + second, edited + second)] == [True, False]


def test_each_launch_of_a_pool_kernel_can_be_edited(command):
    target = ("--target", "MI300A")
    status, printed = command("isa", "disasm", "moe.tiled", *target)
    assert status and "choose one with --kernel" in printed
    sources = set()
    for number in re.findall(r"(\d+) \(\w+\)", printed):
        assert command("isa", "disasm", "moe.tiled", *target, "--kernel", number, "-o", "k.s")[0] == 0
        assert command("isa", "asm", "k.s", "--into", "moe.tiled", "--kernel", number, "-o", "k.co")[0] == 0
        assert command("isa", "disasm", "k.co")[1] == Path("k.s").read_text()
        sources.add(Path("k.s").read_text())
    assert len(sources) == int(number) > 1


def test_loops_nest_and_a_jump_back_from_cold_code_is_none():
    # Each line is its target, and whether the next line follows it.
    flow = [(6, True), (None, True), (None, True), (2, True), (1, True), (None, False), (5, False)]
    assert loops([Line(address, "", "", *line) for address, line in enumerate(flow)]) == [(1, 4), (2, 3)]


def test_check_builds_a_source_as_asm_does(linked, command):
    """A fresh build lies at other addresses than lld's, which is no edit."""
    Path("k.co").write_bytes(linked("gfx942"))
    source = command("isa", "disasm", "k.co")[1].replace("s_endpgm", "s_getpc_b64 s[0:1]\ns_endpgm")
    Path("k.s").write_text(source)
    assert command("isa", "asm", "k.s", "--into", "k.co", "-o", "counter.co", "--no-check") == (0, "")
    Path("k.s").write_text(command("isa", "disasm", "counter.co")[1])
    assert command("isa", "check", "k.s", "--original", "counter.co") == (0, "Nothing found\n")


@pytest.mark.parametrize("target", ["gfx942", "GFX942", "MI300A", "gfx942/MI300X/304", "gfx942:xnack-"])
def test_a_target_by_any_of_its_names(command, target):
    Path("k.co").write_bytes(kernel_around(""))
    assert command("isa", "check", "k.co", "--target", target) == (0, "Nothing found\n")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("isa stats gemm.edited.co", "gemm.edited.co: there is no such file"),
        ("isa stats k.co --target gfx1100", "gfx1100 is not supported"),
        ("isa stats k.co --target MI355X", "holds code for gfx942, and none for gfx950"),
        ("isa check k.ptx", "k.ptx: it is NVIDIA code"),
        ("isa asm k.ptx --target gfx942 -o new", "k.ptx: PTX is for NVIDIA"),
        ("isa asm ptx.s -o new", "ptx.s: NVIDIA code is assembled only from a .ptx file"),
        ("isa asm bare.s --target gfx942 -o new", "bare.s: it defines no kernel"),
        ("isa race gemm.tiled bare.s --enter a/b", "--enter needs a plain name"),
        ("profile k.co", "k.co: a binary, not a profile"),
        ("profile absent.csv", "absent.csv: there is no such file"),
    ],
)
def test_ordinary_mistakes(command, line, message):
    Path("k.co").write_bytes(kernel_around(""))
    Path("bare.s").write_text("s_endpgm")
    for name in ("k.ptx", "ptx.s"):
        shutil.copy(ROOT / "examples/kernels/dots.ptx", name)
    status, printed = command(*line.split())
    assert status and message in printed
    assert not Path("new").exists()


def test_a_missing_extra_is_named(command, monkeypatch):
    monkeypatch.delitem(sys.modules, "kernelpool.isa.diff")
    monkeypatch.setitem(sys.modules, "rapidfuzz.distance", None)
    assert "the `isa` extra installs it" in command("isa", "diff", "a.co", "b.co")[1]


def test_cubins_are_read_and_edited_in_ptx(compiled, command):
    Path("k.cubin").write_bytes(compiled("sm_80")["cubin"])
    [report] = json.loads(command("isa", "stats", "k.cubin", "--json")[1])
    listing = command("isa", "disasm", "k.cubin")[1]
    assert report["mix"]["matrix"] == listing.count("HMMA") > 0
    assert report["loops"] and report["arch"] == "sm_80"

    ptx = compiled("sm_80")["ptx"]
    Path("k.ptx").write_text(ptx.replace("ret;", "nanosleep.u32 5;\nret;"))
    assert command("isa", "asm", "k.ptx", "-o", "new.cubin") == (0, "")
    assert "+ NANOSLEEP" in command("isa", "diff", "k.cubin", "new.cubin")[1]
    Path("k.ptx").write_text(ptx.replace("ret;", "retire;"))
    line = ptx[: ptx.index("ret;")].count("\n") + 1
    assert f"k.ptx:{line}:" in command("isa", "asm", "k.ptx", "-o", "new.cubin")[1]


def test_an_input_is_never_overwritten(command):
    Path("k.co").write_bytes(image := kernel_around("s_nop 0"))
    Path("link.co").symlink_to("k.co")
    command("isa", "disasm", "k.co", "-o", "k.s")
    for arguments in (
        ["disasm", "k.co", "-o", "link.co"],
        *(["asm", "k.s", "--into", "k.co", "-o", to] for to in ("./k.co", "k.s")),
    ):
        status, printed = command("isa", *arguments)
        assert status and "never overwritten" in printed
    assert Path("k.co").read_bytes() == image


def test_an_output_that_is_a_link_is_written_through(command):
    Path("k.co").write_bytes(kernel_around(""))
    Path("link.s").symlink_to("real.s")
    assert command("isa", "disasm", "k.co", "-o", "link.s") == (0, "")
    assert Path("link.s").is_symlink() and "s_endpgm" in Path("real.s").read_text()
    Path("lost.s").symlink_to("absent/real.s")
    status, printed = command("isa", "disasm", "k.co", "-o", "lost.s")
    assert status and "lost.s" in printed and "real.s" not in printed


def test_roundtrip_goes_on_past_a_bad_file_and_fails(command):
    Path("in/deep").mkdir(parents=True)
    for number in range(3):
        Path(f"in/deep/{number}.co").write_bytes(kernel_around(f"s_nop {number}"))
    assert command("isa", "roundtrip", "in", "-j", 2)[0] == 0
    Path("in/cut.co").write_bytes(kernel_around("")[:500])
    status, printed = command("isa", "roundtrip", "in", "-j", 1)
    assert status and "3 of 4 files" in printed and "in/cut.co: truncated" in printed


def test_torch_is_not_imported(tmp_path):
    (tmp_path / "k.co").write_bytes(kernel_around(""))
    for action in ("stats", "disasm", "check", "roundtrip"):
        arguments = [sys.executable, "-X", "importtime", "-m", "kernelpool", "isa", action, tmp_path / "k.co"]
        done = subprocess.run(arguments, cwd=ROOT / "src", capture_output=True, text=True, check=True)
        assert not re.search(r"\| +(torch|triton)$", done.stderr, re.MULTILINE)


def test_a_fatbin_is_read_by_target(compiled, command):
    fatbinary = shutil.which("fatbinary")
    if not fatbinary:
        pytest.skip("needs the CUDA toolkit")
    for arch in ("sm_80", "sm_90"):
        Path(arch).write_bytes(compiled(arch, "softmax", "fp16", 16)["cubin"])
    images = [f"--image3=kind=elf,sm={number},file=sm_{number}" for number in (80, 90)]
    subprocess.run([fatbinary, "--create=k.fatbin", *images], check=True)
    assert "sm_80, sm_90; choose one" in command("isa", "stats", "k.fatbin")[1]
    assert "the same" in command("isa", "diff", "k.fatbin", "sm_90", "--target", "sm_90")[1]
