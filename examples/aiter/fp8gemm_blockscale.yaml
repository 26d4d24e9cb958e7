# AITER's 32x128 block-scaled fp8 GEMM, with pre-shuffled weights and column-major x scales.
# It truncates its result to bf16, where torch rounds.
name: blockscale.aiter_asm
op: blockscale
origin: ROCm/aiter
atomics: true  # in its split-K path, which these arguments never take
workspace:
  - {name: no_bias, bytes: 4 * n, starts: zero}  # it always adds an fp32 bias
requires:
  - arch == 'gfx942'
  - q == 'fp8fnuz' and not wq and out.dtype == 'bf16' and b == 1
  - w_layout == 'shuffled' and not transposed and not sliced
  - (column_scales or m == 1 or k == 128) and x_scale.span == 4 * m * (k // 128)
  - w_scale.stride2 == 1 and w_scale.stride1 == k // 128
  - n % 128 == 0 and k % 128 == 0
  - x.align % 16 == 0 and x.span < 1 << 31
  - w.align % 16 == 0 and w.span < 1 << 31
  - out.align % 16 == 0 and out.span < 1 << 31
launches:
  - source:
      language: binary
      path: hsa/gfx942/fp8gemm_blockscale/fp8gemm_bf16_blockscale_BpreShuffle_32x128.co
      entry: _ZN5aiter42fp8gemm_bf16_blockscale_BpreShuffle_32x128E
    grid: [n // 128, "cdiv(m, 32)"]
    block: [256]
    args:
      - {name: C, type: "*", value: out, padding: 8}
      - {name: A, type: "*", value: x, padding: 8}
      - {name: B, type: "*", value: w, padding: 8}
      - {name: SA, type: "*", value: x_scale, padding: 8}
      - {name: SB, type: "*", value: w_scale, padding: 8}
      - {name: BIAS, type: "*", value: no_bias, padding: 8}
      - {name: M, type: u32, value: m, padding: 12}
      - {name: Ndim, type: u32, value: n, padding: 12}
      - {name: K, type: u32, value: k, padding: 12}
      - {name: PA, type: u32, value: x.stride1, padding: 12}
      - {name: PB, type: u32, value: k, padding: 12}
      - {name: PC, type: u32, value: 2 * out.stride1, padding: 12}
      - {name: KS, type: u32, value: 1, padding: 12}
      - {name: scale_m, type: u32, value: m, padding: 12}
      - {name: scale_n, type: u32, value: n // 128, padding: 12}
      - {name: scale_k, type: u32, value: k // 128, padding: 12}
