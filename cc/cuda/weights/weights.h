// Scales, rounds and transposes the weights of many convolutions in one launch.
//
// Each thread gathers one packet of a result, so nothing passes through shared memory. Plain C++:
// callers need no CUDA header.
#pragma once

#include <cstdint>
#include <vector>

#include "cuda/common/basics.h"

namespace bn::cuda::weights {

// The table of parts is the kernel's argument.
inline constexpr int kMostParts = 32;
inline constexpr int64_t kMostElements = int64_t{1} << 28;  // In one part.

// From (matrices, rows, columns) to (matrices, columns, rows). The rows are a multiple of 8.
struct Part {
  const void* source;
  const float* gain;  // For each matrix, or for each column if there is one matrix. May be null.
  void* result;
  int matrices;
  int rows;
  int columns;
  bool is_wide;  // Whether the source is float32, and not of the result's type.
};

void LoadKernels();

// The results are of the `type`, which is half precision.
void Prepare(const std::vector<Part>& parts, DataType type, void* stream);

}  // namespace bn::cuda::weights
