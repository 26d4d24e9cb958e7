"""2-D convolution.

Whatever their strides, kernels see x as [N, H, W, C], w as [K, R, S, C / groups] and out as [N, P, Q, K].
Beside the problem's fields they have the facts `cg`, `kg` and `pixels`, and each field of an `Axis` as in
`rows.taps` and `columns.outputs`.
"""

from kernelpool.kernels import ANY_GPU, ANYWHERE, HOPPER, NVIDIA

FAMILIES = {
    "halo": NVIDIA,
    "sliding": HOPPER,
    "dense": HOPPER,
    "stem": ANY_GPU,
    "depthwise": ANY_GPU,
    "grouped": ANY_GPU,
    "implicit": ANY_GPU,
    "vendor": ANYWHERE,
}
_IS_VECTORISED = "layout == 'nhwc' and not sliced and cg % 4 == 0"
# On one large group the vendor library is hard to beat, unless it needs a second pass for the bias.
DEFAULTS = (
    ("depthwise", "cg == 1 and (kg == 1 or layout == 'nchw') and rows.taps * columns.taps <= 9"),
    ("halo", "g > 1 and (cg < 32 or layout == 'nchw')"),
    ("sliding", "True"),
    ("dense", "min(c, k) >= 32 and (bias or c <= 64 or pixels * c * k <= 1 << 31)"),
    ("stem", "vendor == 'nvidia' and c <= 4"),
    ("depthwise", "True"),
    ("grouped", "cg <= 16"),
    ("implicit", "g > 1 and 1 < cg <= 128"),
    (
        "implicit",
        f"arch == 'sm_90' and {_IS_VECTORISED} and (bias or r == 1 and pixels * (c + k) <= 3 << 20)",
    ),
    ("vendor", ANYWHERE),
)
