// The CUDA driver, which Triton's launcher calls. Triton really compiles each kernel for the pretended card.
#pragma once
#include "runtime.h"

// cuda.h declares these functions with their full signatures, which a namespace does not hide from C linkage. So they
// get other names in C++, and their own only in the library.
#define DRIVER(name, ...)                      \
  int stand_in_##name(__VA_ARGS__) asm(#name); \
  int stand_in_##name(__VA_ARGS__)

DRIVER(cuInit) { return 0; }
DRIVER(cuDriverGetVersion, int* version) { return *version = CUDA_VERSION, 0; }
DRIVER(cuGetErrorString, int, const char** text) { return *text = "refused by the stand-in", 0; }
DRIVER(cuDeviceGet, int* card, int number) { return *card = number, 0; }
DRIVER(cuDeviceGetAttribute, int* value, int attribute) { return *value = attribute_of_card(attribute), 0; }

DRIVER(cuDevicePrimaryCtxRetain, Handle* context) { return *context = &machine, 0; }
DRIVER(cuDevicePrimaryCtxGetState, int, unsigned* flags, int* is_active) { return *flags = 0, *is_active = 1, 0; }
DRIVER(cuCtxGetCurrent, Handle* context) { return *context = &machine, 0; }
DRIVER(cuCtxSetCurrent) { return 0; }
DRIVER(cuCtxGetDevice, int* card) { return *card = current_card, 0; }
DRIVER(cuCtxGetLimit) { return 0; }
DRIVER(cuCtxSetLimit) { return 0; }

DRIVER(cuStreamIsCapturing, Handle stream, int* status) { return cudaStreamIsCapturing(stream, status); }

DRIVER(cuModuleLoadData, Handle* module) { return *module = new_handle(), 0; }
DRIVER(cuModuleGetFunction, Handle* kernel) { return *kernel = new_handle(), 0; }
DRIVER(cuModuleUnload) { return 0; }
DRIVER(cuFuncSetAttribute) { return 0; }
DRIVER(cuFuncSetCacheConfig) { return 0; }
DRIVER(cuFuncGetAttribute, int* value, int attribute) {
  return *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0, 0;
}

// Triton asks this of every tensor that it hands to a kernel.
DRIVER(cuPointerGetAttribute, void** on_card, int, void* address) {
  *on_card = address;
  return holder_of(address) == current_card ? 0 : refuse("a tensor of another device", CUDA_ERROR_INVALID_VALUE);
}
DRIVER(cuPointerGetAttributes) { return 0; }

DRIVER(cuLaunchKernel, Handle, unsigned x, unsigned y, unsigned z, unsigned width, unsigned height, unsigned depth,
       unsigned, Handle stream) {
  count("triton");
  if (!fits({x, y, z}, {width, height, depth})) return refuse("a grid past the limits", CUDA_ERROR_INVALID_VALUE);
  return launch(stream);
}

DRIVER(cuLaunchKernelEx, const CUlaunchConfig* config, Handle kernel) {
  return stand_in_cuLaunchKernel(kernel, config->gridDimX, config->gridDimY, config->gridDimZ, config->blockDimX,
                                 config->blockDimY, config->blockDimZ, 0, config->hStream);
}
