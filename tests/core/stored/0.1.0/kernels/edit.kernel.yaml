kernelpool: 1
name: gemm.edit
op: gemm
requires: [arch == 'gfx942', arch == 'gfx942', k % 2 == 0, x.dtype == 'fp32', w.dtype == 'fp32', out.dtype == 'fp32', b ==
    1, not bias, not transposed, not sliced, not w_layout, (x.size2 == 1 or x.stride2 == 1) and (x.size1 == 1 or x.stride1
    == x.size2) and (x.size0 == 1 or x.stride0 == x.size2 * x.size1), x.align % 16 == 0, x.span < 1 << 31, (w.size2 == 1 or
    w.stride2 == 1) and (w.size1 == 1 or w.stride1 == w.size2) and (w.size0 == 1 or w.stride0 == w.size2 * w.size1), w.align
    % 16 == 0, w.span < 1 << 31, (out.size2 == 1 or out.stride2 == 1) and (out.size1 == 1 or out.stride1 == out.size2) and
    (out.size0 == 1 or out.stride0 == out.size2 * out.size1), out.align % 16 == 0, out.span < 1 << 31]
origin: an edit of gemm.assembly_dots
version: '1'
launches:
- source: edited.s
  args:
  - {name: x, type: '*fp32', value: x}
  - {name: w, type: '*fp32', value: w}
  - {name: out, type: '*fp32', value: out, padding: 8}
  - {name: columns, type: u32, value: n}
  - {name: depth, type: u32, value: k}
  grid: ['cdiv(n, 64)', m]
  block: [64]
  language: assembly
  entry: dots
features: [all]
