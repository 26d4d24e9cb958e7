"""Mixture of experts. Kernels see weight scales as [E, rows, groups], with stride 0 where they are shared.

| File | Job |
|---|---|
| `few`, `tiled`, `hopper`, `eager` | The families. |
| `kind`, `stages` | What a binary bakes in, and the launches that the families share. |
| `routing`, `prepare`, `*_projection`, `hopper_*`, `epilogue`, `combine` | Device code. |
"""

from kernelpool.kernels import ANY_GPU, ANYWHERE, CPU, HOPPER

FAMILIES = {"few": ANY_GPU, "hopper": HOPPER, "tiled": ANY_GPU, "eager": CPU}
DEFAULTS = (
    ("hopper", "q == 'mxfp4'"),  # only it decodes at the speed of memory
    ("few", "t == 1 or (t == 2 and 8 * t * top <= max(e, mask))"),
    ("hopper", ANYWHERE),
    ("tiled", ANYWHERE),
    ("eager", ANYWHERE),
)
