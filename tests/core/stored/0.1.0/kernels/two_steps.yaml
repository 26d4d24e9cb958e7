kernelpool: 1
op: gemm
name: two_steps
origin: kernelpool tests
repository: none
version: "1"
targets: [amd, sm_90]
dtypes: {x: DTYPE}
layouts: {w: plain}
features: [unaligned]
requires: [k <= BLOCK, BLOCK > 32]
parameters: {DTYPE: [fp16], BLOCK: [32, 64]}
atomics: false
workspace: [{name: sums, bytes: 4 * m * n, starts: any}]
launches:
  - source: two_steps.py
    language: triton
    entry: dots
    options: {num_warps: 1}
    grid: [m, n]
    args:
      - {name: x, type: "*{DTYPE}", value: x}
      - {name: w, type: "*{DTYPE}", value: w}
      - {name: sums, type: "*fp32", value: sums}
      - {name: n, type: i32, value: n}
      - {name: k, type: i32, value: k}
  - source: two_steps.py
    entry: narrow
    grid: [m * n]
    args:
      - {name: sums, type: "*fp32", value: sums}
      - {name: out, type: "*{DTYPE}", value: out}
