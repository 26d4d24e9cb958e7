"""Runs a few lines of assembly on the emulator."""

import struct

import numpy as np

from kernelpool.emulator.launch import Function, Geometry
from kernelpool.emulator.memory import Buffer
from kernelpool.isa import codeobject
from kernelpool.isa.assemble import assemble

_KERNEL = """
.text
.globl k
.p2align 8
.type k,@function
k:
{body}
s_endpgm
.rodata
.p2align 6
.amdhsa_kernel k
{directives}
.end_amdhsa_kernel
"""


def width_of(arch):
    return 32 if arch == "gfx1201" else 64


def run(arch, body, data, *, grid=(1,), block=None, shared=0, budget=10_000, **directives):
    """s[0:1] points at the one argument, which is the address of `data`."""
    of_arch = {"wavefront_size32": 1} if arch == "gfx1201" else {"accum_offset": 32}
    common = {"user_sgpr_kernarg_segment_ptr": 1, "next_free_vgpr": 40, "next_free_sgpr": 40}
    lines = (f".amdhsa_{name} {value}" for name, value in (common | of_arch | directives).items())
    image = assemble(_KERNEL.format(body=body.replace(";", "\n"), directives="\n".join(lines)), arch)
    geometry = Geometry(grid, block or (width_of(arch),), shared)
    function = Function(codeobject.parse(image), "k")
    function.launch(geometry, struct.pack("Q", data.ctypes.data), [Buffer.of("data", data)], budget)
    return data


def run_on_registers(arch, body, *inputs, **settings):
    """The inputs start in v1 to v4, and those four come back, as [4, lanes]. v5 is the lane's number."""
    data = np.zeros((width_of(arch), 4), np.uint32)
    for column, values in enumerate(inputs):
        data[:, column] = values
    wait = "s_wait_kmcnt 0; s_wait_loadcnt_dscnt 0" if arch == "gfx1201" else "s_waitcnt 0"
    source = f"""
        s_load_dwordx2 s[30:31], s[0:1], 0; v_mov_b32 v5, v0; v_lshlrev_b32 v0, 4, v0; {wait}
        global_load_dwordx4 v[20:23], v0, s[30:31]; {wait}
        v_mov_b32 v1, v20; v_mov_b32 v2, v21; v_mov_b32 v3, v22; v_mov_b32 v4, v23
        {body}; {wait}
        {"s_mov_b32 exec_lo, -1" if arch == "gfx1201" else "s_mov_b64 exec, -1"}
        v_mov_b32 v20, v1; v_mov_b32 v21, v2; v_mov_b32 v22, v3; v_mov_b32 v23, v4
        global_store_dwordx4 v0, v[20:23], s[30:31]
    """
    return run(arch, source, data, **settings).T
