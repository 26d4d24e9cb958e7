"""Planted bugs stop the run, with the address and the instruction."""

import contextlib
import dataclasses
import re

import numpy as np
import pytest
import torch
from emulator.assembly import run, run_on_registers, width_of

import kernelpool as kp
from kernelpool.build import Built
from kernelpool.emulator import EmulatorFault, emulated_device
from kernelpool.emulator.errors import Stop
from kernelpool.emulator.instructions import compile_instruction
from kernelpool.emulator.memory import Buffer, Memory
from kernelpool.emulator.statement import Machine
from kernelpool.emulator.waves import EXEC, Waves
from kernelpool.isa import codeobject
from kernelpool.isa.decode import decode
from kernelpool.problem import parse_problem
from kernelpool.runtime import catalogue
from kernelpool.runtime.choose import built_for
from kernelpool.store import winners
from kernelpool.target import AMD_ARCHS
from kernelpool.tuner.gate import Gate

ADDRESS = "s_load_dwordx2 s[4:5], s[0:1], 0; s_waitcnt lgkmcnt(0); v_lshlrev_b32 v0, 2, v0"
RESOURCE = f"{ADDRESS}; s_mov_b32 s6, 256; s_mov_b32 s7, 0x20000"
NOP = (0xBF800000).to_bytes(4, "little")


def words():
    return np.zeros(64, np.uint32)


def tiled_gemm(arch):
    device, problem = emulated_device(arch), parse_problem("gemm", "m=70 n=72 k=256")
    kernel = next(catalogue.members("tiled", problem, device.target))
    return Gate(problem, device, seed=0), kernel, built_for(kernel, device.target)


@pytest.mark.parametrize(
    ("body", "instruction", "cause"),
    [
        (
            f"{ADDRESS}; global_store_dword v0, v0, s[4:5] offset:1",
            "global_store",
            "offset 253 of the nearest, data",
        ),
        (
            f"{ADDRESS}; global_load_dword v1, v0, s[4:5] offset:-4",
            "global_load",
            "load of 4 bytes .* outside",
        ),
        (
            f"{RESOURCE}; s_mov_b32 s6, 260; buffer_store_dword v0, v0, s[4:7], 4 offen",
            "buffer_store",
            "outside every buffer",
        ),
        (f"{ADDRESS}; global_atomic_add v0, v0, s[4:5] offset:2", "global_atomic", "not aligned"),
        (
            "v_mov_b32 v1, 0; global_store_dword v1, v0, s[0:1]",
            "global_store",
            "the arguments, which is read-only",
        ),
        (f"{ADDRESS}; ds_write_b32 v0, v0 offset:4", "ds_write", "LDS offset 256 are outside its 256 bytes"),
        ("v_mov_b32 v0, -4; ds_read_b32 v1, v0", "ds_read", "outside its 256 bytes"),
        ("scratch_store_dword off, v0, off", "scratch_store", "outside its 0 bytes"),
        ("s_load_dword s4, s[0:1], 0; s_add_u32 s5, s4, 1", "s_add_u32", "s4 is used before"),
        # Scalar loads return in any order.
        (
            "s_load_dword s4, s[0:1], 0; s_load_dword s5, s[0:1], 4; s_waitcnt lgkmcnt(1); v_mov_b32 v1, s4",
            "v_mov",
            "s4",
        ),
        (
            f"{ADDRESS}; ds_read_b32 v1, v0; s_waitcnt vmcnt(0); v_mov_b32 v2, v1",
            "v_mov",
            "v1 is used before",
        ),
        (f"{ADDRESS}; global_load_dword v1, v0, s[4:5]; v_mov_b32 v1, 0", "v_mov", "v1 is used before"),
        (
            f"{ADDRESS}; global_load_dword v1, v0, s[4:5]; global_load_dword v2, v0, s[4:5]"
            "; s_waitcnt vmcnt(1); v_mov_b32 v3, v1; v_not_b32 v3, v2",
            "v_not",
            "v2 is used before",
        ),
        (
            f"{RESOURCE}; s_mov_b32 m0, 0; buffer_load_dword v0, s[4:7], 0 offen lds; ds_read_b32 v1, v0",
            "ds_read",
            "LDS is read before",
        ),
        ("v_mov_b32 v32, 0", "v_mov", "beyond the 32 `v` registers"),
        ("v_accvgpr_write_b32 a8, 0", "v_accvgpr", "beyond the 8 `a` registers"),
        ("v_cubeid_f32 v1, v0, v0, v0", "v_cubeid", "does not know this instruction"),
        ("v_mad_u32_u24 v1, v0, v0, v0 clamp", "v_mad", "does not know the modifier clamp"),
        (".long 0xffffffff", ".long", "does not know"),
        ("s_trap 2", "s_trap", "trapped"),
        ("again: s_branch again", "s_branch", "budget of 10000 instructions"),
    ],
)
def test_fault_names_its_instruction(body, instruction, cause):
    with pytest.raises(
        EmulatorFault, match=rf"^k at 0x[0-9a-f]+, `{re.escape(instruction)}[^`]*`: .*{cause}"
    ):
        run("gfx942", body, words(), shared=256)


@pytest.mark.parametrize(
    ("between", "is_finished"),
    [
        ("global_load_b32 v7, v0, s[30:31]; s_wait_loadcnt 1", True),
        ("global_inv; s_wait_loadcnt 1", True),
        ("s_wait_idle", True),
        ("global_wbinv; s_wait_loadcnt 1", False),
        ("global_store_b32 v0, v0, s[30:31]; s_wait_loadcnt 1", False),
        ("s_wait_storecnt_dscnt 0; s_wait_samplecnt 0", False),
    ],
)
def test_what_finishes_a_load_on_gfx12(between, is_finished):
    body = f"global_load_b32 v6, v0, s[30:31]; {between}; v_mov_b32 v2, v6"
    if is_finished:
        assert (run_on_registers("gfx1201", body, 7)[1] == 7).all()
    else:
        with pytest.raises(EmulatorFault, match="v6 is used before"):
            run_on_registers("gfx1201", body, 7)


def test_a_store_that_faults_writes_nothing():
    data = words()
    with pytest.raises(EmulatorFault):
        run("gfx942", f"{ADDRESS}; global_store_dword v0, v0, s[4:5] offset:4", data)
    assert not data.any()


def test_an_unknown_instruction_that_is_not_reached_is_no_fault():
    body = "s_branch over; v_cubeid_f32 v1, v0, v0, v0; over: v_mov_b32 v1, 7"
    assert (run_on_registers("gfx942", body)[0] == 7).all()


def test_a_wait_covers_only_the_waves_that_ran_it():
    body = f"""
        v_readfirstlane_b32 s8, v0; {ADDRESS}; v_mov_b32 v0, 0; global_load_dword v1, v0, s[4:5]
        s_cmp_eq_u32 s8, 64; s_cbranch_scc1 over; s_waitcnt vmcnt(0); over: v_mov_b32 v2, v1
    """
    run("gfx942", body, words(), block=(64,))
    with pytest.raises(EmulatorFault, match="v1 is used before"):
        run("gfx942", body, words(), block=(192,))


@pytest.mark.parametrize(
    ("settings", "cause"), [({"block": (2048,)}, "2048 threads"), ({"shared": 65540}, "LDS")]
)
def test_a_launch_that_the_chip_cannot_make(settings, cause):
    with pytest.raises(EmulatorFault, match=cause):
        run("gfx942", "", words(), **settings)


@pytest.mark.parametrize("arch", AMD_ARCHS)
@pytest.mark.parametrize("counter", ["vmcnt|loadcnt", "lgkmcnt|dscnt"])
def test_deleted_waits_in_a_real_gemm_are_caught(arch, counter):
    gate, kernel, built = tiled_gemm(arch)
    gate.check(kernel, built)
    (image,), (function,) = built.images, codeobject.parse(built.images[0]).kernels.values()
    edited = b"".join(NOP if re.search(counter, i.text) else i.raw for i in decode(function.code, arch))
    with pytest.raises(EmulatorFault, match=r"before (its|the) load"):
        gate.check(kernel, Built(built.manifest, (image.replace(function.code, edited),)))


@pytest.mark.parametrize("arch", AMD_ARCHS)
def test_a_real_gemm_that_stores_past_its_output_is_caught(arch):
    gate, kernel, built = tiled_gemm(arch)
    (launch,) = built.manifest.launches
    args = [
        dataclasses.replace(arg, value=arg.value.replace("out.stride1", "(out.stride1 + 8)"))
        for arg in launch.args
    ]
    wrong = dataclasses.replace(built.manifest, launches=(dataclasses.replace(launch, args=tuple(args)),))
    with pytest.raises(
        EmulatorFault, match=r"_store_.*outside every buffer.*nearest, out, which has 10080 bytes"
    ):
        gate.check(kernel, Built(wrong, built.images))


def test_public_calls_run_binaries_and_record_no_winner():
    x, w = torch.randint(-3, 4, (2, 128, 512)).bfloat16()
    with kp.emulate("MI300A"), kp.tuning():
        out = kp.gemm(x, w, out_dtype=torch.float32)
    assert torch.equal(out, x.float() @ w.float().T)
    assert winners.database.count("winners") == 0
    with kp.emulate("MI300A", budget=20), pytest.raises(EmulatorFault, match="budget of 20"):
        kp.gemm(x, w, out_dtype=torch.float32)


@pytest.mark.parametrize(
    ("target", "budget", "error"),
    [
        ("sm_90", 1, kp.KernelpoolError),
        ("sm_90/H100/132", 1, kp.KernelpoolError),
        (942, 1, TypeError),
        ("gfx942", 0, ValueError),
    ],
)
def test_bad_arguments_of_emulate(target, budget, error):
    with pytest.raises(error):
        kp.emulate(target, budget=budget)


@pytest.mark.parametrize("arch", AMD_ARCHS)
def test_any_instruction_either_runs_or_stops_cleanly(arch):
    rng, width = np.random.default_rng(0), width_of(arch)
    # Mostly zero bits in the second word, or few of the long encodings would be valid.
    code = rng.integers(0, 1 << 32, (6000, 4), np.uint32)
    code[:, 0] |= rng.choice([0, 0xC0000000, 0xD0000000], len(code)).astype(np.uint32)
    code[:, 1] &= code[:, 2] & code[:, 3]
    code[:, 2:] = int.from_bytes(NOP, "little")
    limits = {"v": 256, "a": 256 if width == 64 else 0}
    machine = Machine(arch, width, limits, flushes=False, may_saturate=True)
    data, ran = words(), set()
    for instruction in decode(code.tobytes(), arch):
        with contextlib.suppress(Stop), np.errstate(all="ignore"):
            if compiled := compile_instruction(instruction, machine):
                w = Waves(1, 2, width, 512, 256, 16, Memory([Buffer.of("data", data)]))
                w.v[:], w.s[:EXEC] = 0, 0
                compiled.step(w)
                ran.add(instruction.mnemonic)
    assert len(ran) > 150
