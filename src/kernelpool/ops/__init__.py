"""One module for each op: its checks, public function, reference and examples, gathered in its `OP`."""

# Public name to the module of this package that defines it. `kernelpool` imports it on first use.
PUBLIC = {
    "gemm": "gemm",
    "gemm_a8w8": "gemm_a8w8",
    "gemm_a8w8_blockscale": "gemm_a8w8_blockscale",
    "gemm_a16w4": "gemm_a16w4",
    "gemm_a4w4": "gemm_a4w4",
    "quantize": "quantize",
    "prepack": "prepack",
    "conv2d": "conv2d",
    "fused_moe": "fused_moe",
    "qk_norm_rope": "qk_norm_rope",
    "qk_norm_rope_2way": "qk_norm_rope_2way",
    "mla_reduce": "mla_reduce",
}
