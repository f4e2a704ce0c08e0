// The CUDA runtime, which PyTorch's own kernels, allocator, streams and graphs call.
#pragma once
#include <dlfcn.h>
#include <sys/mman.h>

#include <cstring>

#include "machine.h"

extern "C" {

// ---- Cards

GIVES(cudaGetDeviceCount, int, machine.cards)
GIVES(cudaGetDevice, int, current_card)
GIVES(cudaDriverGetVersion, int, CUDA_VERSION)
GIVES(cudaRuntimeGetVersion, int, CUDA_VERSION)

int cudaSetDevice(int card) {
  if (card >= machine.cards) return fail(cudaErrorInvalidDevice);
  current_card = card;
  return cudaSuccess;
}

int cudaDeviceGetAttribute(int* value, int attribute) { return *value = attribute_of_card(attribute), cudaSuccess; }

int cudaGetDeviceProperties(cudaDeviceProp* card) {
  *card = {};
  snprintf(card->name, sizeof card->name, "Stand-in sm_%d", machine.capability);
  card->totalGlobalMem = machine.memory;
  card->major = attribute_of_card(cudaDevAttrComputeCapabilityMajor);
  card->minor = attribute_of_card(cudaDevAttrComputeCapabilityMinor);
  card->warpSize = attribute_of_card(cudaDevAttrWarpSize);
  card->multiProcessorCount = attribute_of_card(cudaDevAttrMultiProcessorCount);
  card->maxThreadsPerBlock = attribute_of_card(cudaDevAttrMaxThreadsPerBlock);
  card->maxThreadsPerMultiProcessor = attribute_of_card(cudaDevAttrMaxThreadsPerMultiProcessor);
  card->sharedMemPerBlock = attribute_of_card(cudaDevAttrMaxSharedMemoryPerBlock);
  card->sharedMemPerBlockOptin = attribute_of_card(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  card->sharedMemPerMultiprocessor = attribute_of_card(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  card->regsPerBlock = card->regsPerMultiprocessor = attribute_of_card(cudaDevAttrMaxRegistersPerBlock);
  card->maxBlocksPerMultiProcessor = 16;
  card->l2CacheSize = 4 << 20;
  for (int axis = 0; axis < 3; axis++) {
    card->maxThreadsDim[axis] = attribute_of_card(cudaDevAttrMaxBlockDimX + axis);
    card->maxGridSize[axis] = attribute_of_card(cudaDevAttrMaxGridDimX + axis);
  }
  return cudaSuccess;
}

int cudaPeekAtLastError() { return last_error; }

int cudaGetLastError() {
  int error = last_error;
  last_error = cudaSuccess;
  return error;
}

// PyTorch reaches the driver through this.
static int succeed() { return 0; }
int cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long, int* status) {
  void* ours = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
  *function = ours ? ours : reinterpret_cast<void*>(succeed);
  if (status) *status = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

// ---- Kernels

// Registering PyTorch's kernels with the real runtime would have it look for a real driver.
Handle __cudaRegisterFatBinary() { return new_handle(); }
SUCCEEDS(__cudaRegisterFatBinaryEnd)
SUCCEEDS(__cudaUnregisterFatBinary)
SUCCEEDS(__cudaRegisterFunction)
SUCCEEDS(__cudaRegisterVar)
CREATES(__cudaGetKernel)
SUCCEEDS(cudaFuncSetAttribute)
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int, 2)

int cudaFuncGetAttributes(cudaFuncAttributes* kernel) {
  memset(kernel, 0, offsetof(cudaFuncAttributes, cacheModeCA));  // its later fields differ between versions
  kernel->maxThreadsPerBlock = 1024;
  kernel->numRegs = 32;
  kernel->ptxVersion = kernel->binaryVersion = machine.capability;
  return cudaSuccess;
}

// `kernel<<<grid, block, shared, stream>>>()` compiles to a push, a pop and a launch.
static thread_local cudaLaunchConfig_t pushed;

int __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  pushed = {grid, block, shared, stream};
  return cudaSuccess;
}

int __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, cudaStream_t* stream) {
  *grid = pushed.gridDim, *block = pushed.blockDim, *shared = pushed.dynamicSmemBytes, *stream = pushed.stream;
  return cudaSuccess;
}

int cudaLaunchKernel(Handle, dim3 grid, dim3 block, void**, size_t, Handle stream) {
  return fits(grid, block) ? launch(stream) : refuse("a grid or block past the limits", cudaErrorInvalidConfiguration);
}
int __cudaLaunchKernel(Handle, dim3, dim3, void**, size_t, Handle) __attribute__((alias("cudaLaunchKernel")));

int cudaLaunchKernelExC(const cudaLaunchConfig_t* config) {
  return cudaLaunchKernel(nullptr, config->gridDim, config->blockDim, nullptr, 0, config->stream);
}

// ---- Memory

// A card's memory is address space with nothing behind it, so a host that reads it crashes, as it really would.
static void* allocate(size_t bytes, int card) {
  int access = card == HOST ? PROT_READ | PROT_WRITE : PROT_NONE;
  void* start = mmap(nullptr, bytes + 1, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  madvise(start, bytes + 1, MADV_DONTFORK);
  machine.allocations[static_cast<char*>(start)] = {bytes + 1, card};
  machine.used[card] += bytes + 1;
  return start;
}

int cudaMalloc(void** start, size_t bytes) {
  LOCKED;
  if (int error = unless_capturing("an allocation in a capture")) return error;
  if (!machine.owner) machine.owner = getpid();
  if (machine.used[current_card] + bytes > machine.memory) return fail(cudaErrorMemoryAllocation);
  return *start = allocate(bytes, current_card), cudaSuccess;
}

int cudaHostAlloc(void** start, size_t bytes) {
  LOCKED;
  return *start = allocate(bytes, HOST), cudaSuccess;
}

int cudaFree(char* start) {
  LOCKED;
  if (!start) return cudaSuccess;
  if (int error = unless_capturing("freeing memory in a capture")) return error;
  if (machine.owner != getpid()) return refuse("freeing memory after a fork", cudaErrorInitializationError);
  auto [bytes, card] = machine.allocations.extract(start).mapped();
  machine.used[card] -= bytes;
  return munmap(start, bytes);
}
int cudaFreeHost(char*) __attribute__((alias("cudaFree")));

int cudaMemGetInfo(size_t* free, size_t* total) {
  LOCKED;
  *total = machine.memory, *free = machine.memory - machine.used[current_card];
  return cudaSuccess;
}

int cudaPointerGetAttributes(cudaPointerAttributes* found, void* address) {
  int card = holder_of(address);
  found->type = card >= 0 ? cudaMemoryTypeDevice : card == HOST ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered;
  found->device = std::max(card, 0);
  found->devicePointer = found->hostPointer = address;
  return cudaSuccess;
}

int cudaMemcpyAsync(void* to, const void* from, size_t bytes, int, Handle stream) {
  LOCKED;
  bool to_host = holder_of(to) < 0, from_host = holder_of(from) < 0;
  if ((to_host || from_host) && capture_on(stream)) return invalidate(stream, "a copy with the host in a capture");
  // Numbers read as 0. One byte alone is the answer to a check such as "all are finite", and reads as true.
  if (to_host) memset(to, bytes == 1, bytes);
  return launch(stream);
}

int cudaMemcpy(void* to, const void* from, size_t bytes) { return cudaMemcpyAsync(to, from, bytes, 0, nullptr); }
int cudaMemsetAsync(void*, int, size_t, Handle stream) { return launch(stream); }

// ---- Streams and events

int cudaStreamCreate(Handle* stream) {
  LOCKED;
  machine.card_of_stream[*stream = new_handle()] = current_card;
  return cudaSuccess;
}
int cudaStreamCreateWithFlags(Handle*) __attribute__((alias("cudaStreamCreate")));
int cudaStreamCreateWithPriority(Handle*) __attribute__((alias("cudaStreamCreate")));
SUCCEEDS(cudaStreamDestroy)
int cudaStreamGetPriority(Handle, int* priority) { return *priority = 0, cudaSuccess; }
int cudaDeviceGetStreamPriorityRange(int* least, int* most) { return *least = 0, *most = -5, cudaSuccess; }

int cudaStreamQuery(Handle stream) {
  LOCKED;
  return capture_on(stream) ? invalidate(stream, "asking after a stream in its capture") : cudaSuccess;
}

int cudaStreamSynchronize(Handle stream) {
  count("waits");
  return cudaStreamQuery(stream);
}

int cudaDeviceSynchronize() {
  LOCKED;
  count("waits");
  for (auto& [stream, capture] : machine.captures)
    if (machine.card_of_stream[stream] == current_card) return invalidate(stream, "waiting for a card in a capture");
  return cudaSuccess;
}

CREATES(cudaEventCreate)
CREATES(cudaEventCreateWithFlags)

int cudaEventDestroy(Handle event) {
  LOCKED;
  return machine.is_captured.erase(event), cudaSuccess;
}

int cudaEventRecord(Handle event, Handle stream) {
  LOCKED;
  return machine.is_captured[event] = capture_on(stream), cudaSuccess;
}
int cudaEventRecordWithFlags(Handle, Handle) __attribute__((alias("cudaEventRecord")));

int cudaEventQuery(Handle event) {
  LOCKED;
  if (machine.is_captured[event]) return refuse("asking after a captured event", cudaErrorCapturedEvent);
  return unless_capturing("asking after an event in a capture");
}
int cudaEventSynchronize(Handle) __attribute__((alias("cudaEventQuery")));

int cudaStreamWaitEvent(Handle stream, Handle event) {
  LOCKED;
  if (machine.is_captured[event] == bool(capture_on(stream))) return cudaSuccess;
  return refuse("a dependency across the edge of a capture", cudaErrorStreamCaptureIsolation);
}

// ---- Graphs

int cudaThreadExchangeStreamCaptureMode(int* mode) { return std::swap(*mode, capture_mode), cudaSuccess; }

int cudaStreamBeginCapture(Handle stream) {
  LOCKED;
  if (!stream || capture_on(stream)) return refuse("a capture on this stream", cudaErrorIllegalState);
  machine.captures[capturing = stream] = {uintptr_t(new_handle())};
  return cudaSuccess;
}

int cudaStreamEndCapture(Handle stream, Handle* graph) {
  LOCKED;
  if (capturing != stream) return refuse("ending another thread's capture", cudaErrorStreamCaptureWrongThread);
  capturing = nullptr;
  if (machine.captures.extract(stream).mapped().is_invalid)
    return *graph = nullptr, fail(cudaErrorStreamCaptureInvalidated);
  count("graphs");
  return *graph = new_handle(), cudaSuccess;
}

int cudaStreamIsCapturing(Handle stream, int* status) {
  LOCKED;
  Capture* capture = capture_on(stream);
  *status = !capture ? cudaStreamCaptureStatusNone
            : capture->is_invalid ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
  return cudaSuccess;
}

int cudaStreamGetCaptureInfo(Handle stream, int* status, unsigned long long* id, Handle* graph, void**, void**,
                             size_t* dependencies) {
  LOCKED;
  if (id && capture_on(stream)) *id = capture_on(stream)->id;
  if (graph) *graph = stream;
  if (dependencies) *dependencies = 0;
  return cudaStreamIsCapturing(stream, status);
}

int cudaGraphGetNodes(Handle, Handle*, size_t* nodes) { return *nodes = 1, cudaSuccess; }  // PyTorch warns of 0
CREATES(cudaGraphInstantiateWithFlags)
CREATES(cudaUserObjectCreate)
SUCCEEDS(cudaUserObjectRelease)
SUCCEEDS(cudaGraphRetainUserObject)
SUCCEEDS(cudaGraphDestroy)
int cudaGraphExecDestroy() { return unless_capturing("destroying a graph in a capture"); }

int cudaGraphLaunch(Handle, Handle stream) {
  count("replays");
  return launch(stream);
}
}
