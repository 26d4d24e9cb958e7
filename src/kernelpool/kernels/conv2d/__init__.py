"""2-D convolution.

Whatever their strides, kernels see x as [N, H, W, C], w as [K, R, S, C / groups] and out as [N, P, Q, K].
Beside the problem's fields they have the facts `cg`, `kg` and `pixels`, and each field of an `Axis` as in
`rows.taps` and `columns.outputs`. A *planar* tensor is one whose channels are not adjacent, as in NCHW.

Each family has a file, and a large one has its device code in files that start with its name. They share:

| File | Job |
|---|---|
| `describe.py` | arguments, conditions, and what a problem allows |
| `repack.py` | a first launch that makes the operands channels-last |
| `as_gemm.py` | the convolution as Hopper's GEMM sees it |
| `pixels.py` | addresses of pixels, and writing sums |
| `prefetch.py` | bringing a tensor into L2 early |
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
_TAPS = "rows.taps * columns.taps"
_WORK = "pixels * c * k"  # for each tap
_IS_DENSE = "arch == 'sm_90' and g == 1 and c >= 8 and max(x.span, out.span) < 1 << 29"
_SUITS_VENDOR = f"{_IS_DENSE} and not (bias or sliced or mixed) and c % 8 == 0 and k % 8 == 0"
_IS_PLAIN = f"{_TAPS} == 1 and s == 1"
_IS_LARGE_NHWC = f"layout == 'nhwc' and {_WORK} >= 450000000"
_HALF_FILLS_TILES = (
    f"{_SUITS_VENDOR} and {_IS_LARGE_NHWC} and {_TAPS} > 4 and c >= 64 and k > 64"
    " and 5 * c * k < 3 * cdiv(c, 64) * 64 * cdiv(k, 128) * 128"
)
_IS_SHALLOW_AND_HUGE = "64 <= c <= 96 <= k and pixels * k > 1 << (23 if c % 64 else 24)"
_HAS_WIDE_PLANES = (
    f"layout == 'nchw' and rows.size * columns.size % 8 == 0 and (pixels >= 12000 or {_WORK} > 1 << 30)"
)
# The bounds are where each family stopped beating the next on an H100. Other chips are unmeasured, and leave
# one group to the vendor library.
DEFAULTS = (
    ("halo", f"cg == 1 and layout == 'nhwc' and {_TAPS} > 9 and pixels * k <= 300000"),
    ("depthwise", f"cg == 1 and (kg == 1 or layout == 'nchw') and {_TAPS} <= (9 if s == 1 else 25)"),
    ("halo", "g > 1 and (cg < 32 or layout == 'nchw')"),
    ("sliding", "True"),
    ("stem", "vendor == 'nvidia' and c <= 4"),
    ("depthwise", "True"),
    ("grouped", "cg <= 16"),
    ("implicit", f"g > 1 and 1 < cg and (cg <= 128 or arch == 'sm_90' and {_TAPS} == 1)"),
    # One group, and several taps.
    ("im2col", f"{_TAPS} > 1 and (c >= 384 and pixels <= 400 or c >= 256 and {_WORK} > 1 << 31)"),
    ("dense", f"c >= 16 and k >= 32 and not ({_HALF_FILLS_TILES} and {_WORK} > 1 << 30)"),
    ("vendor", _HALF_FILLS_TILES),
    ("im2col", f"{_TAPS} > 1 and c >= 64 and k >= 64"),
    # Strided 1x1 filters.
    ("pointwise", "s > 1 and 128 <= c <= 256 and n * rows.outputs >= 256"),
    ("im2col", "c >= 128"),
    # Plain 1x1 filters. The GEMM wins those deep on few pixels, bound by reading, or large in whole tiles.
    ("vendor", f"{_SUITS_VENDOR} and {_IS_PLAIN} and layout == 'nhwc' and {_IS_SHALLOW_AND_HUGE}"),
    ("pointwise", f"s == 1 and c >= 640 and pixels <= 1600 and {_WORK} <= 1500000000"),
    ("pointwise", f"{_IS_LARGE_NHWC} and min(c, k) >= 64 and (bias or c <= 192 and k >= 2 * c and k > 128)"),
    ("pointwise", "c % 64 == 0 and k in (64, 128, 256) and pixels >= 50000"),
    ("pointwise", f"c % 128 == 0 and k % 128 == 0 and c >= 512 and pixels >= 6000 and {_WORK} > 1 << 31"),
    ("vendor", f"{_SUITS_VENDOR} and {_IS_PLAIN} and {_IS_LARGE_NHWC} and min(c, k) >= 128"),
    ("vendor", f"{_SUITS_VENDOR} and {_IS_PLAIN} and {_HAS_WIDE_PLANES} and c >= 64 and k >= 128"),
    ("implicit", _IS_DENSE),
    # On a few NCHW pixels, cuDNN has given results outside the op's bound.
    ("implicit", f"vendor == 'nvidia' and layout == 'nchw' and {_TAPS} == 1 and pixels <= 256"),
    ("vendor", ANYWHERE),
)
