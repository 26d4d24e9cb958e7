/* A stand-in for libamdhip64. HIP's own header declares each function, so a wrong signature does not compile,
   and each flag is compared with the header's constant. Memory is the host's; a callback runs the kernels. */

#include <hip/hip_runtime_api.h>
#include <stdlib.h>
#include <string.h>

#define REQUIRE(condition) \
  if (!(condition)) return last_error = hipErrorInvalidValue

struct ihipModule_t { const void* image; };
struct ihipModuleSymbol_t { const void* image; char* name; };
struct ihipStream_t { void* to_clear; size_t bytes; };
struct hipUserObject { void* data; hipHostFn_t destroy; };
struct ihipGraph { unsigned long long id; hipUserObject_t held; };

/* What the tests set and read. */
void (*on_launch)(const void* image, const char* name, const unsigned* sizes, hipStream_t stream,
                  const void* arguments, size_t bytes);
hipError_t last_error;
int modules_loaded, streams_alive;

static hipStreamCaptureMode mode = hipStreamCaptureModeGlobal;
static hipGraph_t capturing;
static hipStream_t own_stream;

hipGraph_t begin_capture(unsigned long long id) {
  capturing = calloc(1, sizeof *capturing);
  capturing->id = id;
  return capturing;
}

int end_capture(void) {
  capturing = NULL;
  return mode == hipStreamCaptureModeGlobal;
}

void destroy_graph(hipGraph_t graph) { graph->held->destroy(graph->held->data); }

static int may_allocate(void) { return !capturing || mode == hipStreamCaptureModeRelaxed; }

const char* hipGetErrorString(hipError_t error) {
  return error == hipErrorInvalidImage ? "invalid image" : "invalid argument";
}

hipError_t hipGetLastError(void) {
  hipError_t error = last_error;
  last_error = hipSuccess;
  return error;
}

hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode* other) {
  hipStreamCaptureMode before = mode;
  mode = *other;
  *other = before;
  return hipSuccess;
}

hipError_t hipModuleLoadData(hipModule_t* module, const void* image) {
  REQUIRE(may_allocate());
  if (memcmp(image, "\177ELF", 4)) return last_error = hipErrorInvalidImage;
  *module = malloc(sizeof **module);
  (*module)->image = image; /* not copied, so the caller must keep it */
  modules_loaded++;
  return hipSuccess;
}

hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* name) {
  *function = malloc(sizeof **function);
  **function = (struct ihipModuleSymbol_t){module->image, strdup(name)};
  return hipSuccess;
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                                 unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared,
                                 hipStream_t stream, void** parameters, void** extra) {
  REQUIRE(!parameters && extra[0] == HIP_LAUNCH_PARAM_BUFFER_POINTER);
  REQUIRE(extra[2] == HIP_LAUNCH_PARAM_BUFFER_SIZE && extra[4] == HIP_LAUNCH_PARAM_END);
  REQUIRE(block_x * block_y * block_z <= 1024);
  const unsigned sizes[] = {grid_x, grid_y, grid_z, block_x, block_y, block_z, shared};
  on_launch(function->image, function->name, sizes, stream, extra[1], *(size_t*)extra[3]);
  return hipSuccess;
}

hipError_t hipMalloc(void** address, size_t bytes) {
  REQUIRE(may_allocate());
  *address = memset(malloc(bytes), 0xAB, bytes);
  return hipSuccess;
}

/* On a stream of the caller's own making, it happens only once that stream is waited for. */
hipError_t hipMemsetD8Async(hipDeviceptr_t address, unsigned char value, size_t bytes, hipStream_t stream) {
  REQUIRE(value == 0);
  if (stream && stream == own_stream)
    *stream = (struct ihipStream_t){address, bytes};
  else
    memset(address, value, bytes);
  return hipSuccess;
}

hipError_t hipStreamCreateWithFlags(hipStream_t* stream, unsigned flags) {
  REQUIRE(flags == hipStreamNonBlocking);
  *stream = own_stream = calloc(1, sizeof **stream);
  streams_alive++;
  return hipSuccess;
}

hipError_t hipStreamSynchronize(hipStream_t stream) {
  REQUIRE(stream == own_stream && may_allocate());
  memset(stream->to_clear, 0, stream->bytes);
  return hipSuccess;
}

hipError_t hipStreamDestroy(hipStream_t stream) {
  REQUIRE(stream == own_stream);
  streams_alive--;
  return hipSuccess;
}

hipError_t hipStreamGetCaptureInfo_v2(hipStream_t stream, hipStreamCaptureStatus* status, unsigned long long* id,
                                      hipGraph_t* graph, const hipGraphNode_t** nodes, size_t* count) {
  REQUIRE(stream && !nodes && !count);
  *status = capturing ? hipStreamCaptureStatusActive : hipStreamCaptureStatusNone;
  *id = capturing ? capturing->id : 0;
  *graph = capturing;
  return hipSuccess;
}

hipError_t hipUserObjectCreate(hipUserObject_t* object, void* data, hipHostFn_t destroy, unsigned references,
                               unsigned flags) {
  REQUIRE(references == 1 && flags == hipUserObjectNoDestructorSync);
  *object = malloc(sizeof **object);
  **object = (struct hipUserObject){data, destroy};
  return hipSuccess;
}

hipError_t hipGraphRetainUserObject(hipGraph_t graph, hipUserObject_t object, unsigned count, unsigned flags) {
  REQUIRE(graph == capturing && count == 1 && flags == hipGraphUserObjectMove);
  graph->held = object;
  return hipSuccess;
}
