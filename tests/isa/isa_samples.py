"""Small code objects for the workbench's tests."""

from kernelpool.isa.assemble import assemble

ARCHS = ["gfx90a", "gfx942", "gfx950", "gfx1201", "gfx1250"]
LINKED = [("gfx90a", 4), ("gfx90a:xnack-", 5), ("gfx942:sramecc+:xnack+", 6), ("gfx1201", 5)]


def kernel_around(body, arch="gfx942"):
    accumulators = ".amdhsa_accum_offset 128" if arch.startswith("gfx9") else ""
    return assemble(
        f".globl k\n.p2align 8\n.type k,@function\nk:\n{body}\ns_endpgm\n.rodata\n.amdhsa_kernel k\n"
        f".amdhsa_next_free_vgpr 256\n.amdhsa_next_free_sgpr 96\n{accumulators}\n.end_amdhsa_kernel\n",
        arch,
    )
