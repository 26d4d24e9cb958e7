# AITER's 32x128 MXFP4 GEMM, with pre-shuffled weights and scales. Its strides count values, not bytes.
name: a4w4.aiter_asm
op: a4w4
origin: ROCm/aiter
requires:
  - arch == 'gfx950'
  - out.dtype == 'bf16' and not sliced
  - w_layout == 'shuffled' and w_scale_layout == 'shuffled' and x_scale_layout == 'shuffled'
  - n % 128 == 0 and k % 256 == 0
  - x.align % 16 == 0 and x.span < 1 << 31
  - w.align % 16 == 0 and w.span < 1 << 31
  - out.align % 16 == 0 and out.span < 1 << 31
launches:
  - source:
      language: binary
      path: hsa/gfx950/f4gemm/f4gemm_bf16_per1x32Fp4_BpreShuffle_32x128.co
      entry: _ZN5aiter41f4gemm_bf16_per1x32Fp4_BpreShuffle_32x128E
    grid: [n // 128, "cdiv(m, 32)"]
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
      - {name: strideC0, type: u32, value: out.stride0, padding: 12}
      - {name: strideC1, type: u32, value: 0, padding: 12}
      - {name: strideA0, type: u32, value: 2 * x.stride0, padding: 12}
      - {name: strideA1, type: u32, value: 0, padding: 12}
      - {name: strideB0, type: u32, value: k, padding: 12}
      - {name: strideB1, type: u32, value: 0, padding: 12}
      - {name: Mdim, type: u32, value: m, padding: 12}
      - {name: Ndim, type: u32, value: n, padding: 12}
      - {name: Kdim, type: u32, value: k, padding: 12}
      - {name: ScaleA, type: "*", value: x_scale, padding: 8}
      - {name: ScaleB, type: "*", value: w_scale, padding: 8}
      - {name: strideScaleA0, type: u32, value: k // 32, padding: 12}
      - {name: strideScaleA1, type: u32, value: 0, padding: 12}
      - {name: strideScaleB0, type: u32, value: k // 32, padding: 12}
      - {name: strideScaleB1, type: u32, value: 0, padding: 12}
      - {name: log2_k_split, type: u32, value: 0, padding: 12}
