"""What competes: a folder for each op, and in it a file for each family. See docs/architecture.md."""

# Where a family runs, for the `FAMILIES` table of each folder.
ANYWHERE = "True"
ANY_GPU = "vendor != 'cpu'"
NVIDIA = "vendor == 'nvidia'"
HOPPER = "arch == 'sm_90'"
CPU = "vendor == 'cpu'"
