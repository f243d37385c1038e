// A batch norm with the max pool after it, channels last. Plain C++: callers need no CUDA header.
//
// The activation must keep the order of its inputs. Each window's winner is then its largest x
// where the scale is positive, and its smallest where negative, so y is never needed at full size.
#pragma once

#include <cstdint>

#include "cuda/common/basics.h"

namespace bn::cuda::pool {

inline constexpr int kStride = 2;
inline constexpr int kLargestWindow = 3;
inline constexpr int kMostChannels = 1024;
inline constexpr int64_t kMostPixels = 1 << 30;

// Every window holds an element.
struct Axis {
  int length;
  int windows;
  int size;
  int padding;  // In front.
};

struct Problem {
  int images;
  Axis rows;
  Axis columns;
  int channels;  // A multiple of 8.
  DataType type;
  bool wide;  // Whether y and dy are float32 beside a half-precision x.
  Activation activation;
  float epsilon;
};

// Each pass takes those that it needs. All tensors are aligned to 16 bytes.
struct Buffers {
  const void* x;
  const float* scale;
  const float* bias;
  const float* mean;
  const float* var;
  void* y;
  const void* dy;
  uint8_t* winners;     // For each element of y, which one of its window it is.
  float* partial_sums;  // [parts, 2, channels], which add up to dscale and dbias.
  int parts;
  const float* count;
  const float* dscale;  // Already multiplied by the scale, as is the next.
  const float* dbias;
  void* dx;
};

void LoadKernels();

// Each enqueues one kernel on `stream`, a cudaStream_t, without allocating or synchronising.
void Normalise(const Problem& problem, const Buffers& buffers, void* stream);
void GradientSums(const Problem& problem, const Buffers& buffers, void* stream);
void InputGradient(const Problem& problem, const Buffers& buffers, void* stream);

}  // namespace bn::cuda::pool
