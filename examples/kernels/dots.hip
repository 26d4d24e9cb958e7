// A thread for each element of the output.
//
// kernelpool: 1
// op: gemm
// name: hip_dots
// origin: kernelpool examples
// version: "1"
// grid: ["cdiv(n, 64)", m]
// block: [64]
// args:
//   - {name: x, type: "*fp16", value: x}
//   - {name: w, type: "*fp16", value: w}
//   - {name: out, type: "*fp16", value: out}
//   - {name: n, type: i32, value: n}
//   - {name: k, type: i32, value: k}

__global__ void dots(const _Float16 *x, const _Float16 *w, _Float16 *out, int n, int k) {
  const int row = blockIdx.y, column = blockIdx.x * 64 + threadIdx.x;
  if (column >= n) return;
  float sum = 0;
  for (int i = 0; i < k; i++) sum += float(x[row * k + i]) * float(w[column * k + i]);
  out[row * n + column] = sum;
}
