// The linear kernels, and how a pass runs under a given plan.
#pragma once

#include "cuda/linear/queue.cuh"

namespace bn::cuda::linear {

// These walk the rows.
SheetKernel MomentsKernel(DataType type);
SheetKernel NormaliseKernel(DataType type);
Kernel SumsKernel(DataType type, bool loads_norm);
Kernel CorrectKernel(DataType type);

// These work on what the others leave, and have a fixed size of block.
inline constexpr int kSmallThreads = 256;
inline constexpr int kSmallWarps = kSmallThreads / kWarpThreads;
inline constexpr int kAlgebraTile = 32;
SheetKernel MergeMomentsKernel();
Kernel MergeSumsKernel(DataType type);
Kernel AlgebraKernel(DataType type);

// Measures if the buffers have no y.
void Enqueue(const Problem& problem, const Buffers& buffers, Workspace workspace,
             const SheetPlan& plan, void* stream);

Work WorkOf(Pass pass, const Problem& problem, const Buffers& buffers, Workspace workspace);

void Enqueue(Pass pass, const Problem& problem, const Buffers& buffers, Workspace workspace,
             const Plan& plan, void* stream);

}  // namespace bn::cuda::linear
