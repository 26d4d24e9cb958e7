// A matrix-vector product for decoding: a block for each ROWS rows of w, with K spread over its threads.
//
// kernelpool: 1
// op: gemm
// name: cuda_gemv
// origin: kernelpool examples
// version: "1"
// targets: [sm_90, sm_100, sm_120]
// requires: [m == 1, k % 8 == 0, n % ROWS == 0]
// parameters: {ROWS: [1, 2, 4], THREADS: [128, 256]}
// grid: [n // ROWS]
// block: [THREADS]
// dependent: true
// args:
//   - {name: x, type: "*bf16", value: x}
//   - {name: w, type: "*bf16", value: w}
//   - {name: out, type: "*bf16", value: out}
//   - {name: k, type: i32, value: k}

#include <cuda_bf16.h>

// Two bf16 values in each word: the upper one is already an fp32 but for its low bits.
__device__ float dot(unsigned a, unsigned b, float sum) {
  sum = fmaf(__uint_as_float(a << 16), __uint_as_float(b << 16), sum);
  return fmaf(__uint_as_float(a & 0xffff0000), __uint_as_float(b & 0xffff0000), sum);
}

__global__ void __launch_bounds__(THREADS) gemv(const uint4 *x, const uint4 *w, __nv_bfloat16 *out, int k) {
  __shared__ float partial[ROWS][THREADS / 32];
  const int chunks = k / 8, first = blockIdx.x * ROWS;
  float sums[ROWS] = {};
  // A dependent launch starts early, and so must wait before it touches memory.
  asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" ::: "memory");
#pragma unroll 4
  for (int chunk = threadIdx.x; chunk < chunks; chunk += THREADS) {
    const uint4 a = x[chunk];
    for (int row = 0; row < ROWS; row++) {
      const uint4 b = __ldcs(w + (first + row) * chunks + chunk);
      sums[row] = dot(a.x, b.x, dot(a.y, b.y, dot(a.z, b.z, dot(a.w, b.w, sums[row]))));
    }
  }
  for (int row = 0; row < ROWS; row++) {
    for (int step = 16; step; step /= 2) sums[row] += __shfl_xor_sync(~0u, sums[row], step);
    if (threadIdx.x % 32 == 0) partial[row][threadIdx.x / 32] = sums[row];
  }
  __syncthreads();
  if (threadIdx.x < ROWS) {
    float total = 0;
    for (int warp = 0; warp < THREADS / 32; warp++) total += partial[threadIdx.x][warp];
    out[first + threadIdx.x] = __float2bfloat16(total);
  }
}
