/* Stands in for the CUDA driver, and records what it is asked to launch. */
#include <cuda.h>
#include <string.h>

typedef struct {
    unsigned grid[3], shared, dependent, cluster, size;
    unsigned char buffer[4096];
} record;

record records[16];
int record_count, zeroings, loads, major = 9, capturing;

CUresult cuCtxGetDevice(CUdevice *device) { return *device = 0; }
CUresult cuModuleUnload(CUmodule module) { return loads--, 0; }
CUresult cuModuleLoadData(CUmodule *module, const void *image) { return loads++, *module = (CUmodule)image, 0; }
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) { return *function = (CUfunction)module, 0; }
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value) { return 0; }
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) { return 0; }
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) { return *status = capturing, 0; }
CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, size_t bytes, CUstream stream) { return zeroings++, 0; }

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) {
    *value = which == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT ? 132 : which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? major : 0;
    return 0;
}

/* The descriptor is the address, then the sizes, then the strides. */
CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address,
                                const cuuint64_t *sizes, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
    memset(map, 0, sizeof *map);
    memcpy(map->opaque, &address, 8);
    memcpy(map->opaque + 1, sizes, 8 * rank);
    memcpy(map->opaque + 1 + rank, strides, 8 * (rank - 1));
    return 0;
}

CUresult cuTensorMapEncodeIm2col(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address,
                                 const cuuint64_t *sizes, const cuuint64_t *strides, const int *lower, const int *upper,
                                 cuuint32_t channels, cuuint32_t pixels, const cuuint32_t *steps,
                                 CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                 CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
    const int64_t windows[] = {lower[1], lower[0], upper[1], upper[0], steps[2], steps[1], pixels, channels};
    cuTensorMapEncodeTiled(map, type, rank, address, sizes, strides, 0, steps, interleave, swizzle, promotion, fill);
    memcpy(map->opaque + 2 * rank, windows, sizeof windows);
    return 0;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra) {
    record made = {{config->gridDimX, config->gridDimY, config->gridDimZ}, config->sharedMemBytes, 0, 0, *(size_t *)extra[3]};
    for (unsigned i = 0; i < config->numAttrs; i++) {
        if (config->attrs[i].id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) made.cluster = config->attrs[i].value.clusterDim.x;
        else made.dependent = 1;
    }
    memcpy(made.buffer, extra[1], made.size);
    records[record_count++ % 16] = made;
    return 0;
}
