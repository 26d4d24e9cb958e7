// Kernels with hipBLASLt's conventions: D[free0, free1] = A^T B, with free0 contiguous.
#define KERNEL extern "C" __attribute__((global))
#define DEVICE static __attribute__((device))
typedef _Float16 half;

DEVICE float dot(const half *a, const half *b, unsigned first, unsigned last) {
  float sum = 0;
  for (unsigned i = first; i < last; i++) sum += float(a[i]) * float(b[i]);
  return sum;
}

#if defined(SPLIT_K)
// The macrotile is 64 x 1, and each split leaves its sums in D, which is the workspace.
KERNEL void kernel(float *d, const half *a, const half *b, unsigned free0, unsigned k, unsigned split_stride,
                   unsigned log2_splits) {
  const unsigned splits = 1 << log2_splits, split = __builtin_amdgcn_workgroup_id_y() % splits;
  const unsigned j = __builtin_amdgcn_workgroup_id_y() / splits;
  const unsigned i = __builtin_amdgcn_workgroup_id_x() * 64 + __builtin_amdgcn_workitem_id_x();
  if (i < free0)
    d[split * split_stride + j * free0 + i] = dot(a + i * k, b + j * k, k * split / splits, k * (split + 1) / splits);
}
#else
// It writes nothing unless its patterns, alpha and beta are as hipBLASLt would pass them.
KERNEL void kernel(unsigned pattern1, unsigned padding, half *d, const half *a, const half *b, float alpha, float beta,
                   unsigned free0, unsigned k, unsigned a_bytes, unsigned ldb, unsigned ldd, unsigned pattern2,
                   unsigned long a_batch, unsigned long b_batch, unsigned long d_batch) {
  const unsigned i = __builtin_amdgcn_workgroup_id_x() * 64 + __builtin_amdgcn_workitem_id_x();
  const unsigned j = __builtin_amdgcn_workgroup_id_y(), batch = __builtin_amdgcn_workgroup_id_z();
  if (i < free0 && pattern1 == 0xDB000001 && pattern2 == 0xDB000002 && padding == 0 && beta == 0)
    d[batch * d_batch + j * ldd + i] = alpha * dot(a + batch * a_batch + i * a_bytes / 2, b + batch * b_batch + j * ldb, 0, k);
}
#endif
