// The entry points of the batch-norm kernels. Plain C++: callers need no CUDA header.
#pragma once

#include <cstdint>

#include "cuda/planner/problem.h"

namespace bn::cuda {

// A gate is one bit per element in x's order, lowest bit first: whether the activation was open.
// It needs the last dimension that is longer than one to be a multiple of 8, and so do wide
// tensors, which also exclude a mask. A branch has a word for each row, and needs such
// channels-last data. So does an input bias, which puts the activation before the norm: it is then
// that of x + input_bias, and there is no other optional buffer.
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
  uint8_t* gate;             // Optional.
  const BranchWord* branch;  // Optional.
  void* copy;                // Optional: y again, in x's type.
  const float* input_bias;   // Optional.
  // Optional, both together and only with merged channels. The norm is then that of x + offset, but
  // `mean` is still what to take from x. `own_mean` is x's, in each channel alone.
  const float* offset;
  float* own_mean;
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
  const BranchWord* branch;  // Optional.
  const float* input_bias;   // Optional.
  float* dinput_bias;        // Only when both phases run.
};

// Loads the kernels onto the current device, once. Loading can wait for the device to go idle,
// which must not first happen beside a collective.
void LoadKernels();

// Each enqueues one kernel on `stream`, a cudaStream_t, without allocating or synchronising. A
// workspace of any size works, but a small one costs speed.
void Forward(const Problem& problem, const ForwardBuffers& buffers, Workspace workspace,
             void* stream);
void Backward(const Problem& problem, const BackwardBuffers& buffers, Workspace workspace,
              void* stream);

}  // namespace bn::cuda
