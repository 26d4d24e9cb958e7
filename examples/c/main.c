/* A GEMM and a depthwise convolution from an exported pack, checked against the CPU. See docs/packs.md. */
#include <cuda.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernelpool.h"

#define CHECK(call) do { int status = (call); if (status) { fprintf(stderr, "%s: %d\n", #call, status); exit(1); } } while (0)

typedef struct { uint16_t *host; void *device; size_t count; } tensor; /* of bf16 */

static float value(uint16_t bf16) {
    uint32_t bits = (uint32_t)bf16 << 16;
    float wide;
    memcpy(&wide, &bits, sizeof wide);
    return wide;
}

static void *allocate(size_t bytes) {
    CUdeviceptr address = 0;
    if (bytes) CHECK(cuMemAlloc(&address, bytes));
    return (void *)address;
}

static tensor random_tensor(size_t count) {
    tensor made = {(uint16_t *)malloc(2 * count), allocate(2 * count), count};
    for (size_t i = 0; i < count; i++) made.host[i] = (uint16_t)(0x3E00 + rand() % 0x180 + (rand() % 2 << 15));
    CHECK(cuMemcpyHtoD((CUdeviceptr)made.device, made.host, 2 * count));
    return made;
}

static int is_wrong(uint16_t found, double wanted) { return !(fabs(value(found) - wanted) <= fabs(wanted) / 128 + 1e-3); }

static int gemm(kp_pack *pack, int m, int n, int k) {
    kp_gemm_problem problem = kp_gemm_defaults();
    problem.m = m, problem.n = n, problem.k = k;
    tensor x = random_tensor((size_t)m * k), w = random_tensor((size_t)n * k), out = random_tensor((size_t)m * n);
    kp_workspace workspace = {NULL, 0, false};
    CHECK(kp_gemm_workspace(pack, &problem, &workspace.bytes));
    workspace.data = allocate(workspace.bytes);
    CHECK(kp_gemm(pack, &problem, x.device, w.device, NULL, out.device, &workspace, NULL));
    CHECK(cuMemcpyDtoH(out.host, (CUdeviceptr)out.device, 2 * out.count));

    int wrong = 0;
    for (size_t at = 0; at < out.count; at++) {
        double sum = 0;
        for (int i = 0; i < k; i++) sum += value(x.host[at / n * k + i]) * value(w.host[at % n * k + i]);
        wrong += is_wrong(out.host[at], sum);
    }
    printf("gemm %dx%dx%d: %d wrong, by %s\n", m, n, k, wrong, kp_last_kernel());
    return wrong;
}

/* A 3x3 filter for each channel, padded by 1, on [n, size, size, c]. */
static int depthwise(kp_pack *pack, int n, int size, int c) {
    kp_conv2d_problem problem = kp_conv2d_defaults();
    problem.n = n, problem.h = size, problem.r = 3, problem.c = problem.k = problem.g = c;
    size_t count = (size_t)n * size * size * c;
    tensor x = random_tensor(count), w = random_tensor((size_t)c * 9), out = random_tensor(count);
    kp_workspace workspace = {NULL, 0, false};
    CHECK(kp_conv2d_workspace(pack, &problem, &workspace.bytes));
    workspace.data = allocate(workspace.bytes);
    CHECK(kp_conv2d(pack, &problem, x.device, w.device, NULL, out.device, &workspace, NULL));
    CHECK(cuMemcpyDtoH(out.host, (CUdeviceptr)out.device, 2 * count));

    int wrong = 0;
    for (long at = 0; at < (long)count; at++) {
        double sum = 0;
        for (int tap = 0; tap < 9; tap++) {
            long down = tap / 3 - 1, right = tap % 3 - 1, row = at / c / size % size + down, column = at / c % size + right;
            if (row >= 0 && row < size && column >= 0 && column < size)
                sum += value(x.host[at + (down * size + right) * c]) * value(w.host[at % c * 9 + tap]);
        }
        wrong += is_wrong(out.host[at], sum);
    }
    printf("depthwise %dx%dx%dx%d: %d wrong, by %s\n", n, size, size, c, wrong, kp_last_kernel());
    return wrong;
}

int main(void) {
    CUdevice device;
    CUcontext context;
    kp_pack *pack;
    setvbuf(stdout, NULL, _IOLBF, 0);
    CHECK(cuInit(0));
    CHECK(cuDeviceGet(&device, 0));
    CHECK(cuDevicePrimaryCtxRetain(&context, device));
    CHECK(cuCtxSetCurrent(context));
    CHECK(kp_open(&pack));
    int wrong = gemm(pack, 16, 2048, 4096) + gemm(pack, 300, 512, 1024) + gemm(pack, 33, 37, 53);
    wrong += depthwise(pack, 8, 28, 96) + depthwise(pack, 3, 13, 37);
    kp_close(pack);
    return wrong != 0;
}
