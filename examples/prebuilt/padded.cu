// Every argument in a 16-byte slot of one struct, as hand-written kernels often take them.
// Build it with: nvcc -cubin -arch=sm_90 padded.cu

struct Arguments {
  alignas(16) float *out;
  alignas(16) const float *x;
  alignas(16) const float *w;
  alignas(16) int n;
  alignas(16) int k;
};

extern "C" __global__ void __launch_bounds__(64) padded(Arguments a) {
  const int row = blockIdx.y, column = blockIdx.x * 64 + threadIdx.x;
  if (column >= a.n) return;
  float sum = 0;
  for (int i = 0; i < a.k; i++) sum += a.x[row * a.k + i] * a.w[column * a.k + i];
  a.out[row * a.n + column] = sum;
}
