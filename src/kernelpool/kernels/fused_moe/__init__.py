"""Mixture of experts. Kernels see weight scales as [E, rows, groups], with stride 0 where they are shared.

| File | Job |
|---|---|
| `few`, `tiled`, `hopper`, `eager` | The families. |
| `kind`, `stages` | What a binary bakes in, and the launches that the families share. |
| `routing`, `prepare`, `*_projection`, `hopper_*`, `epilogue`, `combine` | Device code. |

The walks along K are the dense GEMMs' own: `common/matmul/loop.py` and `common/hopper/loops.py`.
"""

from kernelpool.kernels import ANY_GPU, ANYWHERE, CPU, HOPPER

FAMILIES = {"few": ANY_GPU, "hopper": HOPPER, "tiled": ANY_GPU, "eager": CPU}
# By `few`, on average, for tokens that share an expert. Its bound is about what a sort and a sum cost.
_WEIGHTS_READ_AGAIN = "t * (t - 1) * top * top * 3 * d * i // (2 * max(e, mask))"
DEFAULTS = (
    ("hopper", "q == 'mxfp4'"),  # only it decodes at the speed of memory
    ("few", f"t <= 4 and {_WEIGHTS_READ_AGAIN} <= 12000000"),
    ("hopper", ANYWHERE),
    ("tiled", ANYWHERE),
    ("eager", ANYWHERE),
)
