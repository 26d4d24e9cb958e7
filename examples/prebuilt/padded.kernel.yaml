kernelpool: 1
op: gemm
origin: kernelpool examples
version: "1"
source: padded.cubin
grid: ["cdiv(n, 64)", m]
block: [64]
args:
  - {name: out, type: "*fp32", value: out, padding: 8}
  - {name: x, type: "*fp32", value: x, padding: 8}
  - {name: w, type: "*fp32", value: w, padding: 8}
  - {name: n, type: i32, value: n, padding: 12}
  - {name: k, type: i32, value: k, padding: 12}
