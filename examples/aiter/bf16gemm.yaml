# AITER's 32x64 bf16 GEMM. Its strides are in bytes.
name: gemm.aiter_asm
op: gemm
origin: ROCm/aiter
atomics: true  # in its split-K path, which these arguments never take
requires:
  - arch == 'gfx942'
  - dtype == 'bf16' and b == 1 and not bias
  - not transposed and not sliced
  - n % 64 == 0 and k % 64 == 0
  - out.stride1 == n
  - x.align % 16 == 0 and x.span < 1 << 31
  - w.align % 16 == 0 and w.span < 1 << 31
  - out.align % 16 == 0 and out.span < 1 << 31
launches:
  - source:
      language: binary
      path: hsa/gfx942/bf16gemm/bf16gemm_fp32bf16_tn_32x64_pf3_splitk.co
      entry: _ZN5aiter37bf16gemm_fp32bf16_tn_32x64_pf3_splitkE
    grid: [n // 64, "cdiv(m, 32)"]
    block: [256]
    args:
      - {name: D, type: "*", value: out, padding: 8}
      - {name: C, type: "*", value: 0, padding: 8}
      - {name: A, type: "*", value: x, padding: 8}
      - {name: B, type: "*", value: w, padding: 8}
      - {name: alpha, type: fp32, value: 1, padding: 12}
      - {name: beta, type: fp32, value: 0, padding: 12}
      - {name: strideD0, type: u32, value: 0, padding: 12}
      - {name: strideD1, type: u32, value: 0, padding: 12}
      - {name: strideC0, type: u32, value: "n * (2 if out.dtype == 'bf16' else 4)", padding: 12}
      - {name: strideC1, type: u32, value: 0, padding: 12}
      - {name: strideA0, type: u32, value: 2 * x.stride1, padding: 12}
      - {name: strideA1, type: u32, value: 0, padding: 12}
      - {name: strideB0, type: u32, value: 2 * w.stride1, padding: 12}
      - {name: strideB1, type: u32, value: 0, padding: 12}
      - {name: Mdim, type: u32, value: m, padding: 12}
      - {name: Ndim, type: u32, value: n, padding: 12}
      - {name: Kdim, type: u32, value: k, padding: 12}
      - {name: splitk, type: u32, value: 1, padding: 12}
      - {name: is_out_b16, type: u32, value: out.dtype == 'bf16', padding: 12}
      - {name: Bias, type: "*", value: 0, padding: 8}
      - {name: add_bias, type: u32, value: 0, padding: 12}
