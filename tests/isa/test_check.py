"""`check` is silent on what compilers emit, and speaks when what they put in for safety is taken out."""

import re

import pytest
from isa.isa_samples import ARCHS, LINKED, kernel_around

from kernelpool.isa import codeobject
from kernelpool.isa.assemble import assemble_into
from kernelpool.isa.check import check, with_lines
from kernelpool.isa.disassemble import disassemble

MFMA = "v_mfma_f32_32x32x8_f16 a[0:15], v[0:1], v[2:3], a[0:15]"
FLAT_LOADS = "flat_load_dword v1, v[4:5] | flat_load_dword v2, v[6:7]"
WMMA = "v_wmma_f32_16x16x16_f16 v[8:15], v[0:3], v[4:7], v[8:15]"


def kinds(body, arch="gfx942"):
    return [finding.kind for finding in check(codeobject.parse(kernel_around(body.replace("|", "\n"), arch)))]


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize(
    "case",
    [("matmul", "fp16", 64), ("matmul", "i8", 32), ("matmul", "fp32", 32), ("softmax", "fp16", 64)],
    ids=str,
)
def test_silent_on_triton_output(compiled, arch, case):
    assert check(codeobject.parse(compiled(arch, *case)["hsaco"])) == []


@pytest.mark.parametrize(("arch", "version"), LINKED)
def test_silent_on_clang_output(linked, arch, version):
    assert check(codeobject.parse(linked(arch, version))) == []


@pytest.mark.parametrize("arch", ARCHS[:4])
def test_each_deleted_vector_memory_wait_is_caught_with_its_line(compiled, arch):
    original = codeobject.parse(compiled(arch, "softmax")["hsaco"])
    text, deleted = re.subn(r"\ts_wait(cnt vmcnt|_loadcnt ).*\n", "", disassemble(original).text)
    edited = assemble_into(text, original)
    findings = with_lines(check(codeobject.parse(edited), original), text, "k.s", codeobject.parse(edited))
    assert deleted and findings
    for finding in findings:
        assert finding.kind == "wait"
        assert finding.instruction in text.split("\n")[finding.line - 1]


@pytest.mark.parametrize("arch", ["gfx90a", "gfx942", "gfx950"])
@pytest.mark.parametrize("dtype", ["fp16", "fp32", "i8"])
def test_the_compiler_s_wait_states_are_exactly_the_ones_demanded(compiled, arch, dtype):
    original = codeobject.parse(compiled(arch, "matmul", dtype, 64 if dtype == "fp16" else 32)["hsaco"])
    text = disassemble(original).text
    last = text.rindex("v_mfma")
    shorter = text[:last] + re.sub(r"s_nop ([1-9]\d*)", lambda nop: f"s_nop {int(nop[1]) - 1}", text[last:])
    if shorter == text:
        pytest.skip("the compiler found other work to wait with")
    findings = check(codeobject.parse(assemble_into(shorter, original)), original)
    assert {finding.kind for finding in findings} == {"hazard"}


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("v_mov_b32 v127, 0 | v_accvgpr_write_b32 a127, 0 | s_mov_b32 s95, 0", []),
        ("v_mov_b32 v128, 0", ["register"]),
        ("v_accvgpr_write_b32 a128, 0", ["register"]),
        ("s_mov_b64 s[100:101], 0", ["register"]),
        ("global_load_dword v1, v0, s[0:1] | v_mov_b32 v2, v1", ["wait"]),
        ("global_load_dword v1, v0, s[0:1] | v_mov_b32 v1, 0", ["wait"]),
        ("global_load_dword v1, v0, s[0:1] | global_load_dword v1, v0, s[2:3]", []),
        ("ds_read_b32 v1, v0 | ds_read_b32 v2, v0 | s_waitcnt lgkmcnt(1) | v_mov_b32 v3, v1", []),
        ("ds_read_b32 v1, v0 | ds_read_b32 v2, v0 | s_waitcnt lgkmcnt(1) | v_mov_b32 v3, v2", ["wait"]),
        ("ds_read_b32 v1, v0 | s_waitcnt vmcnt(0) | ds_write_b32 v0, v1", ["wait"]),
        (
            "s_load_dword s4, s[0:1] | s_load_dword s5, s[2:3] | s_waitcnt lgkmcnt(1) | s_cmp_eq_u32 s4, 0",
            ["wait"],
        ),
        (f"{FLAT_LOADS} | s_waitcnt vmcnt(1) lgkmcnt(1) | v_mov_b32 v9, v1", ["wait"]),
        ("buffer_load_dword v1, s[4:7], 0 offen lds | v_mov_b32 v1, 0", []),
        ("top: | v_mov_b32 v2, v1 | global_load_dword v1, v0, s[0:1] | s_cbranch_scc1 top", ["wait"]),
        ("ds_read_b32 v1, v0 | s_cbranch_scc1 on | s_waitcnt lgkmcnt(0) | on: | v_mov_b32 v2, v1", ["wait"]),
        (f"{MFMA} | {MFMA} | s_nop 7 | s_nop 2 | v_accvgpr_read_b32 v9, a3", []),
        (f"{MFMA} | s_nop 7 | s_nop 1 | v_accvgpr_read_b32 v9, a3", ["hazard"]),
        (f"{MFMA} | s_branch on | s_nop 15 | on: | global_store_dword v0, a3, s[0:1]", ["hazard"]),
        (f"{MFMA} | v_mfma_f32_16x16x16_f16 a[0:3], v[0:1], v[2:3], a[0:3]", ["hazard"]),
    ],
)
def test_cdna_rules(body, expected):
    assert kinds(body) == expected


@pytest.mark.parametrize(
    ("arch", "body", "expected"),
    [
        ("gfx1201", "global_load_b32 v1, v0, s[0:1] | s_wait_loadcnt 0 | v_mov_b32 v2, v1", []),
        (
            "gfx1201",
            "scratch_load_b32 v1, v0, s0 | scratch_store_b32 v0, v0, s0 | s_wait_loadcnt 1 | v_not_b32 v2,v1",
            ["wait"],
        ),
        ("gfx1201", f"{WMMA} | v_wmma_f32_16x16x16_f16 v[16:23], v[8:11], v[4:7], v[16:23]", ["hazard"]),
        ("gfx1201", f"{WMMA} | v_nop | v_wmma_f32_16x16x16_f16 v[16:23], v[8:11], v[4:7], v[16:23]", []),
        ("gfx1201", f"{FLAT_LOADS} | s_wait_loadcnt_dscnt 0x101 | v_mov_b32 v9, v1", []),
        ("gfx1201", f"{FLAT_LOADS} | s_wait_loadcnt_dscnt 0x101 | v_mov_b32 v9, v2", ["wait"]),
        ("gfx1201", f"{FLAT_LOADS} | s_wait_loadcnt 0 | v_mov_b32 v9, v1", ["wait"]),
        ("gfx1201", "global_load_b32 v1, v0, s[0:1] | s_wait_samplecnt 0 | v_mov_b32 v2, v1", ["wait"]),
        ("gfx1250", "s_set_vgpr_msb 0x40 | v_mov_b32 v0, v1", ["register"]),
    ],
)
def test_gfx12_rules(arch, body, expected):
    assert kinds(body, arch) == expected


def test_only_what_the_edit_introduced_is_reported():
    faulty = "ds_read_b32 v1, v0\nv_mov_b32 v2, v1\ns_waitcnt lgkmcnt(0)\n"
    original = codeobject.parse(kernel_around(faulty))
    edited = codeobject.parse(kernel_around(f"v_mov_b32 v200, 0\n{faulty}"))
    assert [finding.instruction for finding in check(edited, original)] == ["v_mov_b32_e32 v200, 0"]


def test_an_address_that_cannot_follow_the_edit_is_reported():
    jump = "s_getpc_b64 s[4:5]\ns_add_u32 s4, s4, s9\ns_setpc_b64 s[4:5]\n"
    original, edited = (codeobject.parse(kernel_around(jump + more)) for more in ("", "s_sleep 1"))
    assert [finding.kind for finding in check(edited, original)] == ["address"]
