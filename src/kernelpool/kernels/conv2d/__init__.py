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
DEFAULTS = (
    ("halo", "g > 1"),
    ("sliding", "True"),
    ("stem", "True"),
    ("depthwise", "True"),
    ("grouped", "True"),
    ("vendor", ANYWHERE),
)
