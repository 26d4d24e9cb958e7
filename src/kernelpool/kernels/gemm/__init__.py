"""Dense GEMM. Kernels see x as [B, M, K], w as [B, N, K] and out as [B, M, N]."""

from kernelpool.kernels import ANY_GPU, ANYWHERE, CPU, HOPPER

FAMILIES = {
    "gemv": ANY_GPU,
    "hopper": HOPPER,
    "realigned": ANY_GPU,
    "skinny": ANY_GPU,
    "tiled": ANY_GPU,
    "vendor": ANYWHERE,
    "widened": CPU,
}
_IS_PLAIN = "not (sliced or transposed) and k % 8 == 0"
_IS_SMALL = "(m <= 256 or n <= 512) and b * n * k * max(m, 256) <= 1200000000"
_VENDOR_TAKES_TWO_PASSES = "bias and (b > 1 or out == 'fp32')"
# The bounds are where each family stopped beating the next on an H100. Other chips are unmeasured, and leave
# more to the vendor.
DEFAULTS = (
    ("gemv", f"{_IS_PLAIN} and (arch != 'sm_90' or b * n * k > 5000000 or k <= 1024)"),
    ("hopper", "m <= 32 and b * n * k > 12000000"),
    ("skinny", f"{_IS_PLAIN} and m <= (32 if arch == 'sm_90' else 16)"),
    (
        "skinny",
        f"{_IS_PLAIN} and arch == 'sm_90' and {_IS_SMALL}",
    ),
    ("hopper", f"k <= 384 or {_VENDOR_TAKES_TWO_PASSES}"),
    ("tiled", f"{_IS_PLAIN} and ({_VENDOR_TAKES_TWO_PASSES})"),
    ("vendor", ANYWHERE),
)
