"""Dense GEMM. Kernels see x as [B, M, K], w as [B, N, K] and out as [B, M, N]."""

from kernelpool.kernels import ANY_GPU, ANYWHERE, CPU, HOPPER, NVIDIA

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
_RAGGED_ROWS = "(m if 'x' in transposed else k) % 8 or (n if 'w' in transposed else k) % 8"
_IS_UNALIGNED = f"{NVIDIA} and (sliced or {_RAGGED_ROWS})"
_W_IS_ALIGNED = "w.align == 16 and w.stride2 == 1 and w.stride1 % 8 == k % 8 == 0"
_STREAMS_WELL = "(k % 32 == 0 or b * n * k <= 1500000)"  # other rows straddle the cache's sectors
_IS_SMALL = "(m <= 256 or n <= 512) and m * n <= 400000 and b * n * k * max(m, 256) <= 1200000000"
_OUTPUTS_FOR_HOPPER = "(1500000 if k <= 512 else 500000 if k <= 1024 else 260000 if k <= 12288 else 100000)"
_VENDOR_TAKES_TWO_PASSES = "bias and (b > 1 or out == 'fp32')"
# The bounds are where each family stopped beating the next on an H100. Other chips are unmeasured, and leave
# more to the vendor.
DEFAULTS = (
    ("realigned", f"{_IS_UNALIGNED} and {_W_IS_ALIGNED} and b * n * k > 4000000"),
    ("gemv", _IS_UNALIGNED),
    ("skinny", f"{_IS_UNALIGNED} and m <= 16 and (k <= 1024 or b * n > 512)"),
    ("realigned", _IS_UNALIGNED),
    ("gemv", f"{_IS_PLAIN} and (arch != 'sm_90' or b * n * k > 5000000 or k <= 1024)"),
    ("hopper", f"m <= 128 and b * n * k > 12000000 and {_STREAMS_WELL}"),
    ("hopper", f"m > 16 and b * m * n <= {_OUTPUTS_FOR_HOPPER} and {_STREAMS_WELL}"),
    ("skinny", f"{_IS_PLAIN} and {_STREAMS_WELL} and m <= (32 if arch == 'sm_90' else 16)"),
    ("skinny", f"{_IS_PLAIN} and {_STREAMS_WELL} and arch == 'sm_90' and n % 8 and {_IS_SMALL}"),
    ("skinny", "arch == 'sm_90' and not sliced and transposed == 'w' and m <= 64 and b * n * k <= 20000000"),
    ("hopper", f"b == 1 and m <= 256 and 1024 <= n <= 4096 <= k and {_STREAMS_WELL}"),
    ("hopper", f"(k <= 384 and b * m * n <= 1 << 27) or {_VENDOR_TAKES_TWO_PASSES}"),
    ("tiled", f"{_IS_PLAIN} and ({_VENDOR_TAKES_TWO_PASSES})"),
    # cuBLAS is several times slower when the rows of the output are not aligned.
    ("skinny", f"{NVIDIA} and n % 8 and (m <= 64 or (n <= 256 and k >= 2048))"),
    ("tiled", f"{NVIDIA} and n % 8"),
    ("vendor", ANYWHERE),
)
