// Turns CUDA runtime statuses into errors.
#pragma once

#include <cuda_runtime_api.h>

#include <string>

#include "error.h"

namespace bn::cuda {

inline void Check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next call would report this failure again.
  throw Error(std::string("CUDA failed to ") + action + ": " + cudaGetErrorString(status) + " (" +
              cudaGetErrorName(status) + ")");
}

}  // namespace bn::cuda
