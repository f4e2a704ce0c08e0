// The state of the pretended cards, and the rules of CUDA that the stand-in enforces. See __init__.py.
#pragma once
#include <cuda.h>
#include <driver_types.h>
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>
#include <string>

// Streams, events, graphs and the libraries' objects are all just numbers that are never used twice.
using Handle = void*;

struct Allocation {
  size_t bytes;
  int card;  // or HOST, for pinned memory
};
constexpr int HOST = -1, NOWHERE = -2;

struct Capture {
  unsigned long long id;
  bool is_invalid = false;
};

struct Machine {
  const int capability = atoi(getenv("STAND_IN_CAPABILITY"));  // 86 for 8.6
  const int cards = atoi(getenv("STAND_IN_CARDS"));
  const size_t memory = size_t(atoi(getenv("STAND_IN_MIB"))) << 20;

  std::recursive_mutex lock;
  std::map<const char*, Allocation> allocations;  // by their first byte
  std::map<int, size_t> used;                     // by card
  std::map<Handle, int> card_of_stream;           // the default stream is the null handle, and is not here
  std::map<Handle, Handle> stream_of_library;     // cuBLAS and cuDNN are told their stream beforehand
  std::map<Handle, Capture> captures;             // by stream
  std::map<Handle, bool> is_captured;             // by event
  std::map<std::string, long> counts;
  uintptr_t last_handle = 0x1000;
  pid_t owner = 0;  // the process that first used a card
};

// Never destroyed, because PyTorch still calls CUDA while the process exits.
inline Machine& machine = *new Machine;
#define LOCKED std::lock_guard<std::recursive_mutex> guard(machine.lock)

// What CUDA keeps for each thread.
inline thread_local int current_card = 0;
inline thread_local int last_error = cudaSuccess;
inline thread_local int capture_mode = cudaStreamCaptureModeGlobal;
inline thread_local Handle capturing = nullptr;  // the stream whose capture this thread began

inline Handle new_handle() {
  LOCKED;
  return Handle(machine.last_handle += 16);
}

inline void count(const std::string& what) {
  LOCKED;
  machine.counts[what]++;
}

inline int fail(int error) { return last_error = error; }

inline int refuse(const char* reason, int error) {
  count("refusals");
  fprintf(stderr, "The stand-in refuses %s.\n", reason);
  return fail(error);
}

inline Capture* capture_on(Handle stream) {
  auto found = machine.captures.find(stream);
  return found == machine.captures.end() ? nullptr : &found->second;
}

// As on a real card, the capture then fails when it ends, and so does all its work until then.
inline int invalidate(Handle stream, const char* reason) {
  LOCKED;
  machine.captures.at(stream).is_invalid = true;
  return refuse(reason, cudaErrorStreamCaptureUnsupported);
}

// For calls that a thread may not make while it captures, unless it has relaxed its mode.
inline int unless_capturing(const char* reason) {
  return capturing && capture_mode != cudaStreamCaptureModeRelaxed ? invalidate(capturing, reason) : cudaSuccess;
}

// The card that holds `address`, HOST or NOWHERE.
inline int holder_of(const void* address) {
  LOCKED;
  auto byte = static_cast<const char*>(address);
  auto after = machine.allocations.upper_bound(byte);
  if (after == machine.allocations.begin()) return NOWHERE;
  auto& [start, allocation] = *--after;
  return byte < start + allocation.bytes ? allocation.card : NOWHERE;
}

// Every kernel, copy and graph comes through here, and is counted instead of being run.
inline int launch(Handle stream) {
  LOCKED;
  if (machine.owner && machine.owner != getpid()) return refuse("work after a fork", cudaErrorInitializationError);
  if (auto known = machine.card_of_stream.find(stream);
      known != machine.card_of_stream.end() && known->second != current_card)
    return refuse("work on another card's stream", cudaErrorInvalidResourceHandle);
  if (Capture* capture = capture_on(stream)) {
    count("captured");
    return capture->is_invalid ? fail(cudaErrorStreamCaptureInvalidated) : cudaSuccess;
  }
  // A real card would run this once, and the graph would silently lack it.
  if (capturing) return invalidate(capturing, "work that escapes its thread's capture");
  count("launches");
  count("launches_on_" + std::to_string(current_card));
  return cudaSuccess;
}

inline bool fits(dim3 grid, dim3 block) {
  return grid.x && grid.y && grid.z && grid.y < 65536 && grid.z < 65536 && block.x * block.y * block.z <= 1024;
}

// The runtime and the driver number a card's attributes alike.
inline int attribute_of_card(int attribute) {
  const int capability = machine.capability;
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return capability / 10;
    case cudaDevAttrComputeCapabilityMinor: return capability % 10;
    case cudaDevAttrMultiProcessorCount: return capability == 90 ? 132 : 40;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return capability == 90 ? 2048 : capability == 75 ? 1024 : 1536;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return (capability == 90 ? 227 : capability == 75 ? 64 : 99) << 10;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY: return 1024;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxGridDimX: return INT32_MAX;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrWarpSize: return 32;
    default: return 1;
  }
}

// A C function can ignore the arguments after those that it names, so most need no signature of their own.
#define SUCCEEDS(name) \
  int name() { return 0; }
#define GIVES(name, type, value) \
  int name(type* result) { return *result = (value), 0; }
#define CREATES(name) GIVES(name, Handle, new_handle())
