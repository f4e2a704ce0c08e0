// cuBLAS and cuDNN. They accept any problem, need no workspace, and make one launch for each call.
#pragma once
#include "machine.h"

// A library makes its handle for each thread on first use, which allocates.
inline int create_library(Handle* library) {
  *library = new_handle();
  return unless_capturing("setting up cuBLAS or cuDNN in a capture");
}

inline int set_stream(Handle library, Handle stream) {
  LOCKED;
  return machine.stream_of_library[library] = stream, 0;
}

#define LAUNCHES(name)                                 \
  int name(Handle library) {                           \
    LOCKED;                                            \
    return launch(machine.stream_of_library[library]); \
  }

extern "C" {

int cublasCreate_v2(Handle* library) { return create_library(library); }
int cublasSetStream_v2(Handle library, Handle stream) { return set_stream(library, stream); }
SUCCEEDS(cublasDestroy_v2)
SUCCEEDS(cublasSetWorkspace_v2)
SUCCEEDS(cublasGetMathMode)
SUCCEEDS(cublasSetMathMode)
SUCCEEDS(cublasGetPointerMode_v2)
SUCCEEDS(cublasSetPointerMode_v2)
LAUNCHES(cublasSdot_v2)
LAUNCHES(cublasDotEx)
LAUNCHES(cublasSgemv_v2)
LAUNCHES(cublasSgemm_v2)
LAUNCHES(cublasSgemmEx)
LAUNCHES(cublasGemmEx)
LAUNCHES(cublasSgemmStridedBatched)
LAUNCHES(cublasGemmStridedBatchedEx)

CREATES(cublasLtCreate)
CREATES(cublasLtMatmulDescCreate)
SUCCEEDS(cublasLtMatmulDescSetAttribute)
SUCCEEDS(cublasLtMatmulDescDestroy)
CREATES(cublasLtMatrixLayoutCreate)
SUCCEEDS(cublasLtMatrixLayoutSetAttribute)
SUCCEEDS(cublasLtMatrixLayoutDestroy)
CREATES(cublasLtMatmulPreferenceCreate)
SUCCEEDS(cublasLtMatmulPreferenceSetAttribute)
SUCCEEDS(cublasLtMatmulPreferenceDestroy)

int cublasLtMatmulAlgoGetHeuristic(Handle, Handle, Handle, Handle, Handle, Handle, Handle, int, void*, int* found) {
  return *found = 1, 0;
}

int cublasLtMatmul(Handle, Handle, void* /* alpha */, void* /* A */, Handle, void* /* B */, Handle, void* /* beta */,
                   void* /* C */, Handle, void* /* D */, Handle, void* /* algorithm */, void* /* workspace */, size_t,
                   Handle stream) {
  return launch(stream);
}

// From cudnn_graph.h, which the stand-in then need not find.
constexpr int HEURISTICS_DESCRIPTOR = 4, HEURISTICS_RESULTS = 202, TYPE_INT64 = 3;

int cudnnCreate(Handle* library) { return create_library(library); }
int cudnnSetStream(Handle library, Handle stream) { return set_stream(library, stream); }
SUCCEEDS(cudnnDestroy)
SUCCEEDS(cudnnBackendSetAttribute)
SUCCEEDS(cudnnBackendFinalize)
SUCCEEDS(cudnnBackendDestroyDescriptor)
LAUNCHES(cudnnBackendExecute)

int cudnnBackendCreateDescriptor(int kind, Handle* descriptor) {
  if (kind == HEURISTICS_DESCRIPTOR) count("plan_searches");
  return *descriptor = new_handle(), 0;
}

// A search finds one engine, every list is empty, and every number is 0.
int cudnnBackendGetAttribute(Handle, int name, int type, int64_t room, int64_t* length, void* values) {
  if (length) *length = name == HEURISTICS_RESULTS || room == 1;
  if (values && room == 1 && type == TYPE_INT64) *static_cast<int64_t*>(values) = 0;
  return 0;
}
}
