// The entry points of our own kernels. Plain C++: callers need no CUDA header.
#pragma once

#include <cstdint>

namespace bn::cuda {

enum class DataType { kFloat16, kBFloat16, kFloat32 };

enum class Activation { kNone, kRelu, kRelu6, kSilu };

// A direction first reduces x to per-channel values, then applies them to every element. The
// split kernels run one of the two.
enum class Phases { kBoth, kReduce, kApply };

// Activations are row-major [groups, outer, channels, inner], per-channel values are float32
// [groups, channels], and a mask is the low bit of one byte per [groups, outer, inner]. No size is
// zero.
struct Shape {
  int64_t groups;
  int64_t outer;
  int64_t channels;
  int64_t inner;

  int64_t elements() const { return groups * outer * channels * inner; }
};

struct Problem {
  Shape shape;
  DataType type;
  Phases phases;
  Activation activation;
  float epsilon;
};

// May be dirty, and carries nothing between calls. Any size works; a small one costs speed.
struct Workspace {
  void* data;
  int64_t bytes;
};

// A gate is one bit per element in x's order, lowest bit first: whether the ReLU was open. It
// needs the last dimension that is longer than one to be a multiple of 8.
struct ForwardBuffers {
  const void* x;
  const uint8_t* mask;  // Optional.
  const float* scale;
  const float* bias;
  const void* residual;  // Optional.
  float* mean;           // Only read under kApply, as is `var`.
  float* var;
  float* count;
  void* y;
  uint8_t* gate;  // Optional.
};

// dz is the cotangent of the activation's input. `gate`, `residual` and `second_dy` need `dz`,
// and the last two exclude each other.
struct BackwardBuffers {
  const void* x;
  const uint8_t* mask;  // Optional.
  const float* scale;
  const float* bias;
  const float* mean;
  const float* var;
  const float* count;
  const void* dy;
  const void* second_dy;  // Optional: added to dy.
  const uint8_t* gate;    // Optional: replaces the activation's slope.
  const void* residual;   // Optional: part of the activation's input.
  // kApply reads these two instead, already multiplied by the scale of each replica that they span.
  float* dscale;
  float* dbias;
  void* dz;  // Optional, and never under kApply.
  void* dx;
};

// Loads the kernels onto the current device, once. Loading can wait for the device to go idle,
// which must not first happen beside a collective.
void LoadKernels();

// Each enqueues one kernel on `stream`, a cudaStream_t, without allocating or synchronising.
void Forward(const Problem& problem, const ForwardBuffers& buffers, Workspace workspace,
             void* stream);
void Backward(const Problem& problem, const BackwardBuffers& buffers, Workspace workspace,
              void* stream);

}  // namespace bn::cuda
