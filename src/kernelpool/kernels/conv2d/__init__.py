"""2-D convolution.

Whatever their strides, kernels see x as [N, H, W, C], w as [K, R, S, C / groups] and out as [N, P, Q, K].
Beside the problem's fields they have the facts `cg`, `kg` and `pixels`, and each field of an `Axis` as in
`rows.taps` and `columns.outputs`. A *planar* tensor is one whose channels are not adjacent, as in NCHW.

Each family has a file, and a large one has its device code in files that start with its name. They share:

| File | Job |
|---|---|
| `describe.py` | arguments, conditions, and what a problem allows |
| `repack.py` | a first launch that makes the operands channels-last |
| `pixels.py` | addresses of pixels, and writing sums |
| `prefetch.py` | bringing a tensor into L2 early |
| `warp_ptx.py`, `wgmma_ptx.py` | the instructions that Gluon lacks |
"""

from kernelpool.kernels import ANY_GPU, ANYWHERE, HOPPER, NVIDIA

FAMILIES = {
    "halo": NVIDIA,
    "sliding": HOPPER,
    "dense": HOPPER,
    "pointwise": HOPPER,
    "im2col": HOPPER,
    "stem": ANY_GPU,
    "depthwise": ANY_GPU,
    "grouped": ANY_GPU,
    "implicit": ANY_GPU,
    "vendor": ANYWHERE,
}
_IS_PAIRED = "arch == 'sm_90' and layout == 'nhwc' and not sliced and c % 2 == 0"
_IS_VECTORISED = f"{_IS_PAIRED} and c % 4 == 0"
_TAPS = "rows.taps * columns.taps"
DEFAULTS = (
    ("depthwise", f"cg == 1 and (kg == 1 or layout == 'nchw') and {_TAPS} <= (9 if s == 1 else 25)"),
    ("halo", "g > 1 and (cg < 32 or layout == 'nchw')"),
    ("sliding", "True"),
    ("dense", "min(c, k) >= 32 and (bias or c <= 64 or pixels * c * k <= 1 << 31)"),
    ("stem", "vendor == 'nvidia' and c <= 4"),
    ("depthwise", "True"),
    ("grouped", "cg <= 16"),
    ("implicit", "g > 1 and 1 < cg <= 128"),
    # On one group the vendor library wins, except on small problems and where the bias costs it a pass.
    ("implicit", f"{_IS_VECTORISED} and {_TAPS} * c <= 1024 and {_TAPS} * c * k * pixels <= 400_000_000"),
    ("implicit", f"{_IS_VECTORISED} and bias and ({_TAPS} * c <= 2048 or pixels >= 4096)"),
    # It also pads channels to a multiple of 8, in passes of their own.
    ("implicit", f"{_IS_PAIRED} and (c % 8 or k % 8) and {_TAPS} * c <= 1024"),
    ("vendor", ANYWHERE),
)
