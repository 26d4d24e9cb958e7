# AITER's 32x128 int8 GEMM, with a scale for each row and pre-shuffled weights.
# It truncates its result to bf16, where torch rounds.
name: a8w8.aiter_asm
op: a8w8
origin: ROCm/aiter
atomics: true  # in its split-K path, which these arguments never take
workspace:
  - {name: no_bias, bytes: 4 * n, starts: zero}  # it always adds an fp32 bias
requires:
  - arch == 'gfx942'
  - q == 'int8' and out.dtype == 'bf16' and b == 1 and not bias
  - w_layout == 'shuffled' and not transposed and not sliced
  - not per_tensor and x_scale.span == 4 * m and w_scale.span == 4 * n
  - n % 128 == 0 and k % 128 == 0
  - x.align % 16 == 0 and x.span < 1 << 31
  - w.align % 16 == 0 and w.span < 1 << 31
  - out.align % 16 == 0 and out.span < 1 << 31
launches:
  - source:
      language: binary
      path: hsa/gfx942/i8gemm/I8gemm_bf16_perTokenI8_BpreShuffle_32x128.co
      entry: _ZN5aiter41I8gemm_bf16_perTokenI8_BpreShuffle_32x128E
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
