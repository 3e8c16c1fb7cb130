// The calls of the CUDA runtime and the driver whose effects LibTorch depends on.
#include <dlfcn.h>

#include <cstdlib>
#include <cstring>

#include "null_driver/null_gpu.h"

using cohort::null_driver::Graph;
using cohort::null_driver::NullGpu;
using cohort::null_driver::setting;

namespace {

/// What <<<...>>> has said of the next launch.
struct Configuration {
  dim3 grid;
  dim3 block;
  size_t shared_bytes;
  cudaStream_t stream;
};

thread_local Configuration next_launch;
thread_local int current_device = 0;

NullGpu& gpu() { return NullGpu::one(); }

/// Stores a call's result, and returns success.
template <typename Place, typename Value>
cudaError_t give(Place* place, Value value) {
  if (place != nullptr) *place = static_cast<Place>(value);
  return cudaSuccess;
}

template <typename Handle>
cudaError_t give_handle(Handle* handle) {
  gpu().make_handle(handle);
  return cudaSuccess;
}

cudaError_t wait_in(const char* call) {
  gpu().wait(call);
  return cudaSuccess;
}

int do_nothing() { return 0; }

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier, readability-i*)
extern "C" {

// Devices

cudaError_t cudaGetDeviceCount(int* count) { return give(count, setting("NULL_DRIVER_GPUS", 1)); }
cudaError_t cudaGetDevice(int* device) { return give(device, current_device); }
cudaError_t cudaDriverGetVersion(int* version) { return give(version, CUDART_VERSION); }
cudaError_t cudaRuntimeGetVersion(int* version) { return give(version, CUDART_VERSION); }
const char* cudaGetErrorString(cudaError_t /*error*/) { return "out of memory"; }  // the only one

cudaError_t cudaSetDevice(int device) { return give(&current_device, device); }

// Those of an H100, an A100 or an L40S, by the compute capability.
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* card, int device) {
  static const auto capability = static_cast<int>(setting("NULL_DRIVER_SM", 90));
  const auto by_card = [](int on_h100, int on_a100, int on_others) {
    return capability == 90 ? on_h100 : capability == 80 ? on_a100 : on_others;
  };
  *card = {};
  std::strcpy(card->name, "Null GPU");
  card->uuid.bytes[0] = static_cast<char>(device);
  card->major = capability / 10;
  card->minor = capability % 10;
  card->totalGlobalMem = gpu().total_bytes();
  card->l2CacheSize = 40 << 20;
  card->multiProcessorCount = by_card(132, 108, 142);
  card->warpSize = 32;
  card->maxThreadsPerBlock = card->maxThreadsDim[0] = card->maxThreadsDim[1] = 1024;
  card->maxThreadsDim[2] = 64;
  card->maxThreadsPerMultiProcessor = by_card(2048, 2048, 1536);
  card->maxBlocksPerMultiProcessor = by_card(32, 32, 24);
  card->maxGridSize[0] = INT32_MAX;
  card->maxGridSize[1] = card->maxGridSize[2] = 65535;
  card->sharedMemPerBlock = 48 << 10;
  card->sharedMemPerBlockOptin = by_card(227, 163, 99) << 10;
  card->sharedMemPerMultiprocessor = card->sharedMemPerBlockOptin + 1024;
  card->regsPerBlock = card->regsPerMultiprocessor = 1 << 16;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  cudaDeviceProp card;
  cudaGetDeviceProperties(&card, device);
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor:
      return give(value, card.major);
    case cudaDevAttrComputeCapabilityMinor:
      return give(value, card.minor);
    case cudaDevAttrMultiProcessorCount:
      return give(value, card.multiProcessorCount);
    case cudaDevAttrMaxGridDimX:
      return give(value, card.maxGridSize[0]);
    case cudaDevAttrMaxSharedMemoryPerBlock:
      return give(value, card.sharedMemPerBlock);
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      return give(value, card.sharedMemPerBlockOptin);
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
      return give(value, card.sharedMemPerMultiprocessor);
    default:
      return give(value, card.maxThreadsPerBlock);
  }
}

// The driver

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function,
                                             unsigned /*version*/, unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* result) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (*function == nullptr) *function = reinterpret_cast<void*>(do_nothing);
  return give(result, cudaDriverEntryPointSuccess);
}

#if CUDART_VERSION < 13000
cudaError_t cudaGetDriverEntryPoint(const char* name, void** function, unsigned long long flags,
                                    cudaDriverEntryPointQueryResult* result) {
  return cudaGetDriverEntryPointByVersion(name, function, CUDART_VERSION, flags, result);
}
#endif

int cuCtxGetCurrent(void** context) { return give(context, &gpu()); }

int cuDevicePrimaryCtxGetState(int /*device*/, unsigned* flags, int* is_active) {
  *flags = 0;
  return give(is_active, 1);
}

// LibTorch compiles some ops at run time, with a library that a bare program may not find.
int cuModuleLoadData(void** module, const void* /*image*/) {
  cohort::null_driver::require(false, "a kernel that needs NVRTC");
  return give_handle(module);
}

// Memory

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = gpu().free_bytes();
  return give(total, gpu().total_bytes());
}

cudaError_t cudaMalloc(void** block, size_t bytes) {
  *block = gpu().allocate(current_device, bytes);
  return *block == nullptr ? cudaErrorMemoryAllocation : cudaSuccess;
}

cudaError_t cudaFree(void* block) {
  gpu().free(block);
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** block, size_t bytes, unsigned /*flags*/) {
  return posix_memalign(block, 4096, bytes) == 0 ? cudaSuccess : cudaErrorMemoryAllocation;
}

cudaError_t cudaFreeHost(void* block) {
  std::free(block);
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  *attributes = {gpu().holds(address) ? cudaMemoryTypeDevice : cudaMemoryTypeUnregistered,
                 current_device};
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  gpu().copy(to, from, bytes, stream);
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind /*kind*/) {
  gpu().copy(to, from, bytes, nullptr);
  return wait_in("cudaMemcpy");
}

cudaError_t cudaMemsetAsync(void* /*to*/, int /*value*/, size_t /*bytes*/, cudaStream_t stream) {
  gpu().launch("memset", stream);
  return cudaSuccess;
}

// Kernels. nvcc's code calls those that begin with underscores.

void** __cudaRegisterFatBinary(void* /*binary*/) {
  static void* module;
  return &module;
}

void __cudaRegisterFunction(void** /*module*/, const char* kernel, char* /*device_function*/,
                            const char* name) {
  gpu().name_kernel(kernel, name);
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes,
                                     cudaStream_t stream) {
  next_launch = {grid, block, shared_bytes, stream};
  return 0;
}

int __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes,
                               cudaStream_t* stream) {
  *grid = next_launch.grid;
  *block = next_launch.block;
  *shared_bytes = next_launch.shared_bytes;
  return give(stream, next_launch.stream);
}

int __cudaGetKernel(const void** handle, const void* kernel) { return give(handle, kernel); }

cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** /*arguments*/,
                             size_t shared_bytes, cudaStream_t stream) {
  gpu().launch(kernel, grid, block, shared_bytes, stream);
  return cudaSuccess;
}

int __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                       size_t shared_bytes, cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel,
                                void** arguments) {
  return cudaLaunchKernel(kernel, config->gridDim, config->blockDim, arguments,
                          config->dynamicSmemBytes, config->stream);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* /*kernel*/) {
  *attributes = {};
  attributes->ptxVersion = attributes->binaryVersion =
      static_cast<int>(setting("NULL_DRIVER_SM", 90));
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks,
                                                                   const void* /*kernel*/,
                                                                   int /*threads*/,
                                                                   size_t /*shared_bytes*/,
                                                                   unsigned /*flags*/) {
  return give(blocks, 2);
}

// Streams and events

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return give(greatest, -5);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned /*flags*/,
                                         int /*priority*/) {
  return give_handle(stream);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  return give_handle(event);
}

cudaError_t cudaStreamSynchronize(cudaStream_t /*stream*/) { return wait_in(__func__); }
cudaError_t cudaEventSynchronize(cudaEvent_t /*event*/) { return wait_in(__func__); }
cudaError_t cudaDeviceSynchronize() { return wait_in(__func__); }

// Graphs

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  NullGpu::begin_capture(stream);
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t /*stream*/, cudaGraph_t* graph) {
  return give(graph, reinterpret_cast<cudaGraph_t>(gpu().end_capture()));
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return give(status, NullGpu::capture_on(stream) == nullptr ? cudaStreamCaptureStatusNone
                                                             : cudaStreamCaptureStatusActive);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* /*graph*/,
                                     const cudaGraphNode_t** /*dependencies*/,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData** /*edges*/,
#endif
                                     size_t* /*count*/) {
  give(id, reinterpret_cast<uintptr_t>(NullGpu::capture_on(stream)));
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* /*nodes*/, size_t* count) {
  return give(count, reinterpret_cast<Graph*>(graph)->size());
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t /*graph*/,
                                          unsigned long long /*flags*/) {
  return give_handle(executable);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t /*executable*/, cudaStream_t /*stream*/) {
  gpu().replay();
  return cudaSuccess;
}

}  // extern "C"
// NOLINTEND(bugprone-reserved-identifier, readability-i*)
