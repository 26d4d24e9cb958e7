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
# The vendor library is hard to beat on one large group, unless it needs a second pass for the bias.
DEFAULTS = (
    ("depthwise", "cg == 1 and (kg == 1 or layout == 'nchw') and rows.taps * columns.taps <= 9"),
    ("halo", "g > 1"),
    ("sliding", "True"),
    ("dense", "min(c, k) >= 32 and (max(c, k) <= 64 or c <= 256 and pixels * k <= 1 << 22)"),
    ("stem", "True"),
    ("depthwise", "True"),
    ("grouped", "cg < 12"),
    ("implicit", "layout == 'nhwc' and not (mixed or sliced) and cg % 4 == 0 and (g > 1 or bias and r == 1)"),
    ("vendor", ANYWHERE),
)
