// Everything that an edit must keep pointing at the right place: calls, constants, variables and pointers.
#define KERNEL extern "C" __attribute__((global))
#define DEVICE __attribute__((device))

static __attribute__((constant)) const float weights[8] = {3, 1, 4, 1, 5, 9, 2, 6};
DEVICE int calls;
DEVICE float bias[4] = {1, 2, 3, 4};
DEVICE float *biases[2] = {bias, bias + 2};

static DEVICE __attribute__((noinline)) float weigh(float x, int i) { return x * weights[i & 7]; }

KERNEL void first(float *x, int n) {
  for (int i = __builtin_amdgcn_workitem_id_x(); i < n; i += 64) x[i] = weigh(x[i], i);
}

KERNEL void second(float *x, int n) {
  for (int i = 0; i < n; i++) x[i] = weigh(*biases[i & 1], n) + calls++;
}
