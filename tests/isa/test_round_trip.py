"""Unedited source gives back the same bytes; edited source gives a file that LLVM's own tools accept."""

import os
import random
import re
from pathlib import Path

import pytest
from isa.isa_samples import ARCHS, LINKED, kernel_around

from kernelpool.errors import KernelpoolError
from kernelpool.isa import bundle, codeobject
from kernelpool.isa.assemble import assemble, assemble_into
from kernelpool.isa.disassemble import disassemble
from kernelpool.isa.roundtrip import find_files, round_trip


def source_of(image):
    original = codeobject.parse(image)
    source = disassemble(original)
    assert assemble_into(source.text, original) == image
    return source


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("kernel", ["matmul", "softmax"])
def test_triton_output_comes_back_without_raw_words(compiled, arch, kernel):
    source = source_of(compiled(arch, kernel)["hsaco"])
    # Newer compilers pair two instructions that read one register, which this LLVM will not assemble.
    assert source.raw == len(re.findall(r"\.long .* ; v_dual_", source.text))
    assert f".amdhsa_kernel {kernel}" in source.text
    assert not re.search(r"s_c?branch\w* \d", source.text)


@pytest.mark.parametrize(("arch", "version"), LINKED)
def test_clang_output_comes_back(linked, arch, version):
    source = source_of(linked(arch, version))
    assert source.raw == 0
    assert "will not follow" not in source.text


@pytest.mark.parametrize("arch", ARCHS)
def test_any_bytes_come_back(arch):
    generator = random.Random(arch)
    body = "\n".join(f".long {generator.getrandbits(32)}" for _ in range(600))
    assert source_of(kernel_around(body, arch)).instructions > 300


@pytest.mark.parametrize(
    ("arch", "words", "line"),
    [
        ("gfx950", "0xd3ac6000, 0x22715, 0xd3ad0c2c, 0x8cb2d900", r"v_mfma_scale.* ; xor 0x6000"),
        ("gfx1250", "0xd76d001c, 0x04023b1c", r"v_cvt_pk_bf16_f32 v28, v28, v29 ; xor 0x400000000000000"),
        ("gfx1201", "0xd4170001, 0x02020301", r"v_cmp_o_f32_e64 s1, v1, v1 ; xor 0x200000000000000"),
        ("gfx942", "0xd0da003e, 0x7d06", r"v_cmpx_eq_u32_e64 s\[62:63\], v6, s62\n"),
        ("gfx1201", "0x7f023901", r"v_mov_b16_e32 v1.h, v1.l"),
        ("gfx1250", "0xbf8608f7", r"s_set_vgpr_msb 0xf7 ; xor 0x800"),
        ("gfx1250", "0xd0310000, 0x200000, 0x7c7c2420", r"tensor_load_to_lds s\[32:35\].* ; xor 0x400001"),
        ("gfx942", "0x8201ff01, 0xffffffff", r"s_addc_u32 s1, s1, \(\.-\.\)\+-1"),
    ],
)
def test_unusual_encodings_stay_editable(arch, words, line):
    source = source_of(kernel_around(f".long {words}", arch))
    assert re.search(line, source.text)
    assert source.raw == 0


def test_a_note_left_on_another_instruction_is_refused():
    with pytest.raises(KernelpoolError, match=r"source:5:11: this note belongs to another"):
        kernel_around("s_nop 0 ; xor 0x400000000000000")


def meaning(llvm_tool, path):
    """What LLVM's objdump sees, with each address replaced by what lies there. `s_nop`s are left out."""
    listing = llvm_tool("llvm-objdump", "-d", path)
    rows = re.findall(r"^\t(.*?)\s*// ([0-9A-F]+):", listing, re.MULTILINE)
    code = [(int(address, 16), text) for text, address in rows]
    kept = [address for address, text in code if not text.startswith(("s_nop", "s_code_end"))]
    sections = re.findall(
        r"\] (\.\S+) +\w+ +(\w{16}) \w+ (\w+) \w+ +W?A", llvm_tool("llvm-readelf", "-SW", path)
    )

    def place(address):
        [(name, start)] = [
            (n, int(a, 16)) for n, a, size in sections if 0 <= address - int(a, 16) < int(size, 16)
        ]
        return (name, sum(each < address for each in kept) if name == ".text" else address - start)

    seen, base = [], None
    for address, text in code:
        if branch := re.fullmatch(r"(s_c?branch\w*) (\d+)", text):
            seen.append((branch[1], place(address + 4 + 4 * ((int(branch[2]) ^ 0x8000) - 0x8000))))
        elif base and (low := re.fullmatch(r"s_add(_co)?_u32 .*, (0x\w+|-?\d+)", text)):
            seen.append(place(base + int(low[2], 0) & 0xFFFFFFFF))
            base = None
        elif address in kept:
            seen.append(text)
            base = address + 4 if text.startswith("s_getpc") else base
    tables = llvm_tool("llvm-readelf", "--all", "-W", path)
    for address, name in re.findall(r"\d+: (\w{16}) +\d+ (?:FUNC|OBJECT) .* (\S+)$", tables, re.MULTILINE):
        seen.append((name, place(int(address, 16))))
    for address, kind, rest in re.findall(r"^(\w{16}) +\w{16} (R_\w+) +(.*)", tables, re.MULTILINE):
        seen.append((place(int(address, 16)), place(int(rest, 16)) if "RELATIVE" in kind else rest[17:]))
    return seen + [
        (name, place(kernel.entry)) for name, kernel in codeobject.parse(path.read_bytes()).kernels.items()
    ]


@pytest.mark.parametrize("count", [1, 3000])
@pytest.mark.parametrize("origin", [*LINKED, "triton"], ids=str)
def test_everything_lands_where_it_did_after_an_insertion(
    compiled, linked, llvm_tool, tmp_path, origin, count
):
    image = compiled("gfx942")["hsaco"] if origin == "triton" else linked(*origin)
    original = codeobject.parse(image)
    inserted = f".rept {count}\ns_nop 3\n.endr\n"
    text, places = re.subn(
        r"(?m)^(?=\t(s_cbranch|s_add_u32|s_add_co_u32))", inserted, disassemble(original).text, count=5
    )
    edited = assemble_into(text, original)
    (tmp_path / "old.co").write_bytes(image)
    (tmp_path / "new.co").write_bytes(edited)
    assert meaning(llvm_tool, tmp_path / "new.co") == meaning(llvm_tool, tmp_path / "old.co")
    assert llvm_tool("llvm-objdump", "-d", tmp_path / "new.co").count("s_nop 3") >= places * count > 0

    loaded = codeobject.parse(edited)
    for segment, following in zip(loaded.segments, loaded.segments[1:], strict=False):
        assert (segment.address + segment.size - 1) // 4096 < following.address // 4096
    for kernel in loaded.kernels.values():
        [home] = [each for each in loaded.segments if 0 <= kernel.entry - each.address < each.size]
        assert home.executable
        assert home.data[kernel.entry - home.address :].startswith(kernel.code)
    # Taking the instructions out again shrinks it.
    (tmp_path / "back.co").write_bytes(assemble_into(disassemble(original).text, loaded))
    assert meaning(llvm_tool, tmp_path / "back.co") == meaning(llvm_tool, tmp_path / "old.co")


def test_descriptor_and_metadata_edits_take_effect(compiled, llvm_tool, tmp_path):
    original = codeobject.parse(compiled("gfx942")["hsaco"])
    text = re.sub(r"next_free_vgpr \d+", "next_free_vgpr 504", disassemble(original).text)
    edited = assemble_into(
        text.replace(".offset: 0\n", f".offset: 0\n        .name: {'x' * 5000}\n"), original
    )
    kernel = codeobject.parse(edited).kernels["matmul"]
    assert (kernel.descriptor.vgprs, kernel.args[0].name) == (504, "x" * 5000)
    assert kernel.code == original.kernels["matmul"].code
    (tmp_path / "new.co").write_bytes(edited)
    assert "x" * 5000 in llvm_tool("llvm-readelf", "--all", tmp_path / "new.co")


@pytest.mark.parametrize(("arch", "version"), LINKED)
def test_a_fresh_build_means_the_same_as_lld_s(linked, llvm_tool, tmp_path, arch, version):
    (tmp_path / "old.co").write_bytes(linked(arch, version))
    (tmp_path / "new.co").write_bytes(fresh := assemble(source_of(linked(arch, version)).text))
    old, new = codeobject.parse(linked(arch, version)), codeobject.parse(fresh)
    assert (new.target_id, new.version, new.metadata) == (old.target_id, old.version, old.metadata)

    def code(name):
        seen = meaning(llvm_tool, tmp_path / name)
        return [each for each in seen if isinstance(each[0], str)]

    assert sorted(map(str, code("new.co"))) == sorted(map(str, code("old.co")))
    source_of(fresh)


@pytest.mark.parametrize("arch", ARCHS[:4])
def test_a_compiler_s_own_assembly_builds(compiled, arch):
    theirs, ours = (
        codeobject.parse(image) for image in (compiled(arch)["hsaco"], assemble(compiled(arch)["amdgcn"]))
    )
    assert len(ours.kernels["matmul"].code) == len(theirs.kernels["matmul"].code)
    assert ours.kernels["matmul"].descriptor.fields == theirs.kernels["matmul"].descriptor.fields


def test_tensile_s_long_branch_follows_an_edit():
    jump = "s_getpc_b64 s[4:5]\ns_add_i32 s6, far, 4\n"
    jump += "s_add_u32 s4, s4, s6\ns_addc_u32 s5, s5, 0\ns_setpc_b64 s[4:5]\n"
    original = codeobject.parse(kernel_around(f"{jump}s_nop 7\nfar:"))
    edited = assemble_into(disassemble(original).text.replace("s_nop 7", "s_nop 7\ns_nop 7"), original)
    expected = kernel_around(f"{jump}s_nop 7\ns_nop 7\nfar:")
    assert codeobject.parse(edited).kernels["k"].code == codeobject.parse(expected).kernels["k"].code


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("  v_mov_b32 v0, banana!", r"source:5:\d+: "),
        ("  s_branch nowhere", r"source:5:12: undefined label"),
        ("  s_add_u32 s0, s0, nowhere@rel32@lo+4", r"source:5:21: undefined label nowhere"),
        ("  s_branch .Lnowhere", r"source:5:12: undefined label"),
    ],
)
def test_errors_name_line_and_column(line, message):
    with pytest.raises(KernelpoolError, match=message):
        kernel_around(line)


@pytest.mark.parametrize("compress", [(), ("--offload-compress",)])
def test_bundles(linked, command, compress):
    data = linked("gfx942", 5, "--offload-arch=gfx90a", "--gpu-bundle-output", *compress)
    Path("both.co").write_bytes(data)
    assert command("isa", "roundtrip", "both.co")[0] == 0
    assert "choose one with --target" in command("isa", "disasm", "both.co")[1]
    command("isa", "disasm", "both.co", "--target", "gfx90a", "-o", "k.s")
    assert command("isa", "asm", "k.s", "--into", "both.co", "-o", "same.co")[0] == 0
    assert Path("same.co").read_bytes() == data

    Path("k.s").write_text(Path("k.s").read_text().replace("s_endpgm", "s_sleep 1\ns_endpgm"))
    assert command("isa", "asm", "k.s", "--into", "both.co", "-o", "new.co")[0] == 0
    assert bundle.code_objects(Path("new.co").read_bytes())["gfx942"] == bundle.code_objects(data)["gfx942"]
    assert "+ s_sleep 1" in command("isa", "diff", "both.co", "new.co", "--target", "gfx90a")[1]


@pytest.mark.skipif("KERNELPOOL_TEST_AITER" not in os.environ, reason="needs a copy of ROCm/aiter")
def test_a_sample_of_aiter():
    for path in find_files([Path(os.environ["KERNELPOOL_TEST_AITER"], "hsa")])[::60]:
        [outcome] = round_trip(path)
        assert (outcome.error, outcome.raw) == (None, 0)
