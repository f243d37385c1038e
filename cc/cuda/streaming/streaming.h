// A norm whose statistics are given, in one pass each way. Plain C++: callers need no CUDA header.
//
// Forward also takes y's mean in each group. Backward stores the direct term of dx as it sums.
#pragma once

#include <cstdint>

#include "cuda/common/basics.h"

namespace bn::cuda::streaming {

inline constexpr int kMostVectorElements = 1 << 28;

// Tensors are (groups, rows, channels), and vectors (groups, channels).
struct Problem {
  int groups;
  int64_t rows;
  int channels;  // A multiple of 8.
  DataType type;
  Activation activation;
  float epsilon;
};

// All are aligned to 16 bytes.
struct Buffers {
  const void* x;
  const float* scale;
  const float* bias;
  const float* mean;
  const float* var;
  void* y;
  float* y_mean;

  const void* dy;
  const float* dy_sum;      // Optional: the cotangent of y's sum,
  const float* dy_squares;  // and that of the sum of its squared deviations from `y_mean`.
  void* dx;
  float* dscale;
  float* dbias;

  Workspace workspace;  // At least 8 bytes for each element of a vector.
};

void LoadKernels();

// Each enqueues one kernel on `stream`, a cudaStream_t, and a small one that adds up its blocks'
// sums. Neither allocates or synchronises.
void Forward(const Problem& problem, const Buffers& buffers, void* stream);
void Backward(const Problem& problem, const Buffers& buffers, void* stream);

}  // namespace bn::cuda::streaming
