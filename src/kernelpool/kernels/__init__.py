"""What competes: a folder for each op, and in it a file for each family. See docs/architecture.md."""

# Where a family runs, for the `FAMILIES` table of each folder.
ANYWHERE = "True"
ANY_GPU = "vendor != 'cpu'"
NVIDIA = "vendor == 'nvidia'"
HOPPER = "arch == 'sm_90'"
DEPENDENT_LAUNCH = "arch not in ('sm_80', 'sm_86', 'sm_87', 'sm_89') and vendor == 'nvidia'"
CPU = "vendor == 'cpu'"

# Where the matrix unit takes each e4m3 flavour.
HAS_FP8_UNIT = {
    "fp8": "arch in ('gfx950', 'gfx1201') or vendor == 'nvidia' and arch not in ('sm_80', 'sm_86', 'sm_87')",
    "fp8fnuz": "arch == 'gfx942'",
}
