"""Instructions that compiled code seldom exercises at its edges, against Python's own integers."""

import random
import struct

import numpy as np
import pytest
from emulator.assembly import run, run_on_registers, width_of

from kernelpool.target import AMD_ARCHS

WORD = 0xFFFFFFFF
EDGES = (0, 1, 2, 31, 32, 0x7FFF, 0x8000, 0xFFFF, 0x800000, 0x7FFFFFFF, 0x80000000, WORD)
LANES = np.arange(64)


def signed(value, bits=32):
    return (value + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


def bits_of(value):
    return struct.unpack("I", struct.pack("f", value))[0]


def permuted(high, low, selectors):
    octets = struct.pack("II", low, high)
    table = [*octets, *(255 * (octets[i] >> 7) for i in (1, 3, 5, 7)), 0, 255, 255, 255]
    return int.from_bytes(bytes(table[selector & 15] for selector in struct.pack("I", selectors)), "little")


def scalar(instruction):
    """Runs it for each lane in turn on s1 to s3; the result is s1, with SCC added at bit 31."""
    return f"""
        s_mov_b32 m0, 0
        next: v_readlane_b32 s1, v1, m0; v_readlane_b32 s2, v2, m0; v_readlane_b32 s3, v3, m0
        s_bitcmp1_b32 s3, 0; {instruction}; s_cselect_b32 s2, 0x80000000, 0; s_xor_b32 s1, s1, s2
        v_writelane_b32 v1, s1, m0; s_add_u32 m0, m0, 1; s_cmp_lt_u32 m0, 64; s_cbranch_scc1 next
    """


def flagged(value, scc):
    return value ^ bool(scc) << 31


def field(value, first, width):
    return signed(signed(value) >> first, width) if width else 0


CDNA = {
    "v_mul_hi_u32 v1, v1, v2": lambda a, b, c: a * b >> 32,
    "v_mul_hi_i32 v1, v1, v2": lambda a, b, c: signed(a) * signed(b) >> 32,
    "v_mad_i32_i24 v1, v1, v2, v3": lambda a, b, c: signed(a, 24) * signed(b, 24) + c,
    "v_mul_hi_u32_u24 v1, v1, v2": lambda a, b, c: (a & 0xFFFFFF) * (b & 0xFFFFFF) >> 32,
    "v_mad_i64_i32 v[2:3], vcc, v1, v2, -5; v_mov_b32 v1, v3": lambda a, b, c: (
        signed(a) * signed(b) - 5 >> 32
    ),
    "v_add_co_u32 v1, vcc, v1, v2; v_addc_co_u32 v1, vcc, 0, v3, vcc": lambda a, b, c: c + (a + b >> 32),
    "v_sub_co_u32 v1, vcc, v1, v2; v_subbrev_co_u32 v1, vcc, 0, v3, vcc": lambda a, b, c: c - (a < b),
    "v_add_u32 v1, v1, v2 clamp": lambda a, b, c: min(a + b, WORD),
    "v_sub_i32 v1, v1, v2 clamp": lambda a, b, c: min(max(signed(a) - signed(b), -(1 << 31)), WORD >> 1),
    "v_bfe_i32 v1, v1, v2, v3": lambda a, b, c: field(a, b & 31, c & 31),
    "v_bfe_u32 v1, v1, v2, v3": lambda a, b, c: a >> (b & 31) & (1 << (c & 31)) - 1,
    "v_bfm_b32 v1, v1, v2": lambda a, b, c: (1 << (a & 31)) - 1 << (b & 31),
    "v_alignbyte_b32 v1, v1, v2, v3": lambda a, b, c: (a << 32 | b) >> 8 * (c & 3),
    "v_and_b32 v3, 0x0f0f0f0f, v3; v_perm_b32 v1, v1, v2, v3": permuted,
    "v_ashrrev_i64 v[2:3], v1, v[2:3]; v_mov_b32 v1, v2": lambda a, b, c: signed(c << 32 | b, 64) >> (a & 63),
    "v_ffbh_u32 v1, v1": lambda a, b, c: 32 - a.bit_length() if a else -1,
    "v_ffbl_b32 v1, v1": lambda a, b, c: (a & -a).bit_length() - 1,
    "v_ffbh_i32 v1, v1": lambda a, b, c: 32 - max(signed(a), ~signed(a)).bit_length() if 0 < a < WORD else -1,
    "v_bfrev_b32 v1, v1": lambda a, b, c: int(f"{a:032b}"[::-1], 2),
    "v_med3_i32 v1, v1, v2, v3": lambda *values: sorted(map(signed, values))[1],
    "v_dot4_i32_i8 v1, v1, v2, v3": lambda a, b, c: (
        c + sum(signed(a >> i, 8) * signed(b >> i, 8) for i in (0, 8, 16, 24))
    ),
    # The older 16-bit instructions clear the other half, and the newer keep it.
    "v_add_u16 v1, v2, v3": lambda a, b, c: b + c & 0xFFFF,
    "v_mad_u16 v1, v2, v3, 1": lambda a, b, c: a & ~0xFFFF | b * c + 1 & 0xFFFF,
    "v_mad_u16 v1, v2, v3, 1 op_sel:[1,0,0,1]": lambda a, b, c: a & 0xFFFF | (b >> 16) * c + 1 << 16,
    "v_pk_sub_i16 v1, v1, v2 op_sel:[1,0] op_sel_hi:[0,1]": lambda a, b, c: (
        (a >> 16) - b & 0xFFFF | a - (b >> 16) << 16
    ),
    "v_add_u32_sdwa v1, sext(v2), v3 dst_sel:BYTE_2 dst_unused:UNUSED_PRESERVE"
    " src0_sel:BYTE_1 src1_sel:WORD_1": lambda a, b, c: a & ~0xFF0000 | ((b >> 8) + (c >> 16) & 255) << 16,
    "v_mov_b32_sdwa v1, sext(v2) dst_sel:WORD_0 dst_unused:UNUSED_SEXT src0_sel:BYTE_3": lambda a, b, c: (
        signed(b >> 24, 8)
    ),
    "v_cmpx_lt_i32 vcc, v1, v2; v_mov_b32 v1, v3": lambda a, b, c: c if signed(a) < signed(b) else a,
    "s_set_gpr_idx_on 2, gpr_idx(SRC0); v_mov_b32 v1, v1; s_set_gpr_idx_off": lambda a, b, c: c,
    scalar("s_addc_u32 s1, s1, s2"): lambda a, b, c: flagged(a + b + c % 2, a + b + c % 2 > WORD),
    scalar("s_subb_u32 s1, s1, s2"): lambda a, b, c: flagged(a - b - c % 2, a < b + c % 2),
    scalar("s_add_i32 s1, s1, s2"): lambda a, b, c: flagged(a + b, signed(a) + signed(b) != signed(a + b)),
    scalar("s_lshl3_add_u32 s1, s1, s2"): lambda a, b, c: flagged(8 * a + b, 8 * a + b > WORD),
    scalar("s_min_i32 s1, s1, s2"): lambda a, b, c: flagged(min(a, b, key=signed), signed(a) < signed(b)),
    scalar("s_mulk_i32 s1, 0xfff0"): lambda a, b, c: flagged(a * -16, c % 2),
    scalar("s_cmpk_lt_u32 s1, 0x8000"): lambda a, b, c: flagged(a, a < 0x8000),
    scalar("s_bfe_i32 s1, s1, 0x90005"): lambda a, b, c: flagged(field(a, 5, 9), field(a, 5, 9)),
    scalar("s_lshl_b32 s1, s1, s2"): lambda a, b, c: flagged(a << b % 32, a << b % 32 & WORD),
}
RDNA = {
    "v_dual_mov_b32 v1, v2 :: v_dual_mov_b32 v2, v1; v_sub_nc_u32 v1, v1, v2": lambda a, b, c: b - a,
    "v_maxmin_u32 v1, v1, v2, v3": lambda a, b, c: min(max(a, b), c),
    "v_add_nc_u16 v1.h, v2.l, v3.h": lambda a, b, c: a & 0xFFFF | b + (c >> 16) << 16,
    "s_mov_b32 m0, 1; v_movrels_b32 v1, v2": lambda a, b, c: c,
    "s_mov_b32 m0, 1; v_movreld_b32 v0, v2": lambda a, b, c: b,
}


@pytest.mark.parametrize(
    ("arch", "body", "reference"),
    [(arch, *case) for arch, cases in {"gfx942": CDNA, "gfx1201": RDNA}.items() for case in cases.items()],
    ids=lambda value: value.split("s3, 0;")[-1].strip()[:30] if isinstance(value, str) else "",
)
def test_integer_instruction(arch, body, reference):
    rng = random.Random(body)
    for _ in range(3):
        draws = [
            [rng.choice((rng.choice(EDGES), rng.getrandbits(32))) for _ in range(width_of(arch))]
            for _ in "abc"
        ]
        expected = [reference(*values) & WORD for values in zip(*draws, strict=True)]
        assert run_on_registers(arch, body, *draws)[0].tolist() == expected


@pytest.mark.parametrize(
    ("body", "inputs", "expected", "denormals"),
    [
        ("v_fma_f32 v1, v1, v1, -1.0", (1 + 2**-13,), bits_of(2**-12 + 2**-26), 3),
        ("v_mul_f32 v1, -|v1|, v2 mul:2", (3.0, 5.0), bits_of(-30), 3),
        ("v_add_f32 v1, v1, v2 clamp", (3.0, 5.0), bits_of(1), 3),
        ("v_max_f32 v1, v1, v2", (float("nan"), -2.0), bits_of(-2), 3),
        ("v_min_f32 v1, v1, v2", (0.0, -0.0), 0x80000000, 3),
        ("v_cvt_i32_f32 v1, v1", (-1e20,), 0x80000000, 3),
        ("v_cvt_u32_f32 v1, v1", (float("nan"),), 0, 3),
        ("v_mul_f32 v1, 0.5, v1", (2.0**-126,), 0x400000, 3),
        ("v_mul_f32 v1, 0.5, v1", (2.0**-126,), 0, 0),
        ("v_cvt_pkrtz_f16_f32 v1, v1, v2", (1e9, -1.0009), 0xBC007BFF, 3),
        ("v_cvt_pk_fp8_f32 v1, v2, v3", (0.0, 1.0, 1e3), 0x8040, 3),
        (
            "s_setreg_imm32_b32 hwreg(HW_REG_MODE, 23, 1), 1; v_cvt_pk_fp8_f32 v1, v2, v3",
            (0.0, 1.0, 1e3),
            0x7F40,
            3,
        ),
        ("v_cvt_f16_f32 v1, v1; v_fma_mix_f32 v1, v1, v2, 1.0 op_sel_hi:[1,0,0]", (3.0, 5.0), bits_of(16), 3),
    ],
)
def test_float_instruction(body, inputs, expected, denormals):
    found = run_on_registers("gfx942", body, *map(bits_of, inputs), float_denorm_mode_32=denormals)
    assert (found[0] == expected).all()


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("v_mov_b32_dpp v1, v5 row_shl:3", np.where(LANES % 16 < 13, LANES + 3, 99)),
        ("v_mov_b32_dpp v1, v5 row_shr:1 bound_ctrl:1", np.where(LANES % 16, LANES - 1, 0)),
        (
            "v_mov_b32_dpp v1, v5 row_ror:1 bank_mask:1",
            np.where(LANES % 16 < 4, LANES // 16 * 16 + (LANES + 15) % 16, 99),
        ),
        (
            "s_bitset0_b32 exec_lo, 4; v_mov_b32_dpp v1, v5 wave_ror:1",
            np.where(LANES // 2 == 2, 99, np.roll(LANES, 1)),
        ),
        ('ds_swizzle_b32 v1, v5 offset:swizzle(BITMASK_PERM,"01pip")', LANES & 0b100111 ^ 0b01010),
        ("v_bfrev_b32 v2, 1; ds_read_b32 v1, v2 offset:8", 0 * LANES),
        ("v_mbcnt_lo_u32_b32 v1, -1, 0; v_mbcnt_hi_u32_b32 v1, -1, v1", LANES),
        ("ds_write_b32 v2, v2; v_mov_b32 v3, 1; ds_add_rtn_u32 v1, v2, v3", LANES),
    ],
)
def test_movement_between_lanes(body, expected):
    assert run_on_registers("gfx942", body, 99, shared=4)[0].tolist() == expected.tolist()


def test_a_buffer_range_cuts_between_dwords_and_counts_the_scalar_offset():
    body = """
        s_mov_b32 s32, 40; s_mov_b32 s33, 0x20000; s_mov_b64 s[4:5], s[30:31]; s_mov_b64 s[6:7], s[32:33]
        buffer_load_dwordx4 v[8:11], v0, s[4:7], 16 offen; s_waitcnt 0
        v_mov_b32 v1, v8; v_mov_b32 v2, v9; v_mov_b32 v3, v10; v_mov_b32 v4, v11
    """
    found = run_on_registers("gfx942", body, LANES, 101, 102, 103).T
    assert found[:2].tolist() == [[1, 101, 102, 103], [2, 101, 0, 0]] and not found[2:].any()


@pytest.mark.parametrize(("arch", "expected"), [("gfx942", 0x56780000), ("gfx1201", 0x5678CDEF)])
def test_a_load_into_half_a_register(arch, expected):
    found = run_on_registers(arch, "global_load_short_d16_hi v2, v0, s[30:31]", 0x12345678, 0x89ABCDEF)
    assert (found[1] == expected).all()


@pytest.mark.parametrize("arch", ["gfx942", "gfx1201"])
def test_scratch_is_private_to_a_lane(arch):
    body = (
        "v_mov_b32 v6, 4; scratch_store_dword v6, v5, off offset:8; scratch_load_dword v1, off, off offset:12"
    )
    found = run_on_registers(arch, body, private_segment_fixed_size=16, enable_private_segment=1)
    assert found[0].tolist() == list(range(width_of(arch)))


@pytest.mark.parametrize("arch", AMD_ARCHS)
def test_every_thread_of_a_large_three_dimensional_grid_knows_its_place(arch):
    """The block ends in the middle of a wave, and the grid takes several batches."""
    grid, block = (11, 7, 5), (5, 3, 6)
    ids = "s_mov_b32 s2, ttmp9; s_and_b32 s3, ttmp7, 0xffff; s_lshr_b32 s4, ttmp7, 16" * (arch == "gfx1201")
    body = f"""
        {ids}; s_load_dwordx2 s[8:9], s[0:1], 0; {"s_wait_kmcnt 0" if ids else "s_waitcnt 0"}
        v_mov_b32 v1, s4; v_mad_u32_u24 v1, v1, 7, s3; v_mad_u32_u24 v1, v1, 11, s2
        v_bfe_u32 v2, v0, 20, 10; v_mad_u32_u24 v1, v1, 6, v2
        v_bfe_u32 v2, v0, 10, 10; v_mad_u32_u24 v1, v1, 3, v2
        v_bfe_u32 v2, v0, 0, 10; v_mad_u32_u24 v1, v1, 5, v2
        v_lshlrev_b32 v2, 2, v1; global_atomic_xor v2, v1, s[8:9]
    """
    data = np.zeros(np.prod(grid + block), np.uint32)
    wanted = {"system_sgpr_workgroup_id_y": 1, "system_sgpr_workgroup_id_z": 1, "system_vgpr_workitem_id": 2}
    assert (run(arch, body, data, grid=grid, block=block, **wanted) == np.arange(len(data))).all()


def test_a_barrier_holds_the_wave_that_is_ahead():
    """The second wave writes after a detour to a higher address, which the scheduler would take last."""
    body = """
        s_load_dwordx2 s[4:5], s[0:1], 0; v_mov_b32 v1, 0; v_readfirstlane_b32 s6, v0
        s_cmp_eq_u32 s6, 0; s_cbranch_scc0 writer
        s_barrier; ds_read_b32 v2, v1; s_waitcnt 0; global_store_dword v1, v2, s[4:5]; s_endpgm
        writer: v_mov_b32 v2, 42; ds_write_b32 v1, v2; s_waitcnt 0; s_barrier
    """
    assert run("gfx942", body, np.zeros(1, np.uint32), block=(128,), shared=4)[0] == 42


def test_a_call_returns():
    body = "s_call_b64 s[8:9], double; s_call_b64 s[8:9], double; s_branch done"
    body += "; double: v_add_u32 v1, v1, v1; s_setpc_b64 s[8:9]; done:"
    assert (run_on_registers("gfx942", body, LANES)[0] == 4 * LANES).all()
