/* Enough of the CUDA runtime for ONNX Runtime's CUDA provider to load and run on a machine with no GPU.
 * Memory is the host's and copies are real. No kernel runs: each launch and copy is reported to `listener`. */
#include <cuda_runtime_api.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define MOST_KERNELS 65536
#define DEFAULT_SHARED_BYTES 49152 /* what a kernel may ask for, unless it was allowed more */

static struct kernel { const void *function; const char *name; size_t shared_bytes; } kernels[MOST_KERNELS];
static int kernel_count;
static struct { dim3 grid, block; size_t shared_bytes; void *stream; } pending;
static cudaError_t last_error;

int capability = 80, most_shared_bytes = 166912;
void (*listener)(const char *event, const char *name, void *destination, size_t bytes);

static struct kernel *find(const void *function) {
  for (int i = 0; i < kernel_count; i++)
    if (kernels[i].function == function) return &kernels[i];
  abort();
}

static cudaError_t launch(const void *function, dim3 grid, dim3 block, size_t shared_bytes) {
  struct kernel *kernel = find(function);
  size_t threads = (size_t)block.x * block.y * block.z;
  if (!grid.x || !grid.y || !grid.z || grid.y > 65535 || grid.z > 65535 || !threads || threads > 1024 ||
      shared_bytes > kernel->shared_bytes || shared_bytes > most_shared_bytes)
    return last_error = cudaErrorInvalidConfiguration;
  listener("launch", kernel->name, 0, shared_bytes);
  return cudaSuccess;
}

/* What the compiler's <<<grid, block>>> turns into. */
void __cudaRegisterFunction(void **binary, const void *function, char *unused, const char *name) {
  if (kernel_count == MOST_KERNELS) abort();
  kernels[kernel_count++] = (struct kernel){function, name, DEFAULT_SHARED_BYTES};
}
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, void *stream) {
  pending.grid = grid, pending.block = block, pending.shared_bytes = shared_bytes, pending.stream = stream;
  return 0;
}
int __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared_bytes, void **stream) {
  *grid = pending.grid, *block = pending.block, *shared_bytes = pending.shared_bytes, *stream = pending.stream;
  return 0;
}
int __cudaGetKernel(const void **kernel, const void *function) { return *kernel = function, 0; }
int __cudaLaunchKernel(const void *function, dim3 grid, dim3 block, void **arguments, size_t shared_bytes) {
  return launch(function, grid, block, shared_bytes);
}
cudaError_t cudaLaunchKernel(const void *function, dim3 grid, dim3 block, void **_, size_t shared, cudaStream_t on) {
  return launch(function, grid, block, shared);
}
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *how, const void *function, void **arguments) {
  return launch(function, how->gridDim, how->blockDim, how->dynamicSmemBytes);
}
cudaError_t cudaFuncSetAttribute(const void *function, enum cudaFuncAttribute attribute, int value) {
  if (attribute == cudaFuncAttributeMaxDynamicSharedMemorySize) find(function)->shared_bytes = value;
  return cudaSuccess;
}
cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void *data) { return function(data), 0; }
cudaError_t cudaPeekAtLastError(void) { return last_error; }
cudaError_t cudaGetLastError(void) {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}
const char *cudaGetErrorName(cudaError_t error) { return "cudaErrorInvalidConfiguration"; }
const char *cudaGetErrorString(cudaError_t error) { return "the launch asks for more than this GPU has"; }

/* Memory. Pages that only kernels would touch are never committed. */
cudaError_t cudaMalloc(void **memory, size_t bytes) {
  *memory = mmap(0, bytes + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return *memory == MAP_FAILED ? cudaErrorMemoryAllocation : cudaSuccess;
}
cudaError_t cudaMallocHost(void **memory, size_t bytes) { return cudaMalloc(memory, bytes); }
cudaError_t cudaHostAlloc(void **memory, size_t bytes, unsigned flags) { return cudaMalloc(memory, bytes); }
cudaError_t cudaMemsetAsync(void *memory, int value, size_t bytes, cudaStream_t stream) {
  return memset(memory, value, bytes), cudaSuccess;
}
cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind) {
  memmove(to, from, bytes);
  if (kind == cudaMemcpyHostToDevice) listener("to_device", "", to, bytes);
  if (kind == cudaMemcpyDeviceToHost) listener("to_host", "", to, bytes);
  return cudaSuccess;
}
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind, cudaStream_t stream) {
  return cudaMemcpy(to, from, bytes, kind);
}
cudaError_t cudaMemGetInfo(size_t *free, size_t *total) { return *free = *total = 16ull << 30, cudaSuccess; }

/* The one GPU. */
cudaError_t cudaGetDeviceCount(int *count) { return *count = 1, cudaSuccess; }
cudaError_t cudaGetDevice(int *index) { return *index = 0, cudaSuccess; }
cudaError_t cudaDriverGetVersion(int *version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int *version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
  return *status = cudaStreamCaptureStatusNone, cudaSuccess;
}
cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *gpu, int index) {
  *gpu = (struct cudaDeviceProp){
      .major = capability / 10, .minor = capability % 10, .totalGlobalMem = 16ull << 30, .multiProcessorCount = 40,
      .warpSize = 32, .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 1024, .regsPerBlock = 65536,
      .maxThreadsDim = {1024, 1024, 64}, .maxGridSize = {2147483647, 65535, 65535},
      .sharedMemPerBlock = DEFAULT_SHARED_BYTES, .sharedMemPerBlockOptin = most_shared_bytes,
      .sharedMemPerMultiprocessor = most_shared_bytes};
  return cudaSuccess;
}
cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int index) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return *value = capability / 10, cudaSuccess;
    case cudaDevAttrComputeCapabilityMinor: return *value = capability % 10, cudaSuccess;
    case cudaDevAttrMaxSharedMemoryPerBlock: return *value = DEFAULT_SHARED_BYTES, cudaSuccess;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return *value = most_shared_bytes, cudaSuccess;
    case cudaDevAttrMaxGridDimX: return *value = 2147483647, cudaSuccess;
    case cudaDevAttrWarpSize: return *value = 32, cudaSuccess;
    default: return *value = 1024, cudaSuccess;
  }
}
cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *about, const void *function) {
  *about = (struct cudaFuncAttributes){.ptxVersion = capability, .binaryVersion = capability, .maxThreadsPerBlock = 1024};
  return cudaSuccess;
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *function, int threads,
                                                                   size_t shared_bytes, unsigned flags) {
  return *blocks = 1, cudaSuccess;
}

/* cuDNN, whose reductions the provider calls. */
size_t cudnnGetVersion(void) { return 91900; }
int cudnnGetReductionWorkspaceSize(void *handle, void *how, void *x, void *y, size_t *bytes) { return *bytes = 0; }
int cudnnGetReductionIndicesSize(void *handle, void *how, void *x, void *y, size_t *bytes) { return *bytes = 0; }
