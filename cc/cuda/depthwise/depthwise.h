// The depthwise kernels. Plain C++: callers need no CUDA header.
#pragma once

#include "cuda/depthwise/plan.h"

namespace bn::cuda::depthwise {

void LoadForwardKernels();
void LoadBackwardKernels();

// Each enqueues one kernel on `stream`, a cudaStream_t, and a small one that adds up its blocks'
// sums. Neither allocates or synchronises.
void Forward(const Problem& problem, const Plan& plan, const Buffers& buffers, void* stream);
void Backward(const Problem& problem, const Plan& plan, const Buffers& buffers, void* stream);

}  // namespace bn::cuda::depthwise
