// From a call's buffers to the planner's input, and from a plan to a running kernel.
#pragma once

#include <initializer_list>

#include "cuda/kernel.cuh"
#include "cuda/plan.h"

namespace bn::cuda {

inline bool AreAligned(std::initializer_list<const void*> buffers) {
  uintptr_t bits = 0;
  for (const void* buffer : buffers) bits |= reinterpret_cast<uintptr_t>(buffer);
  return bits % kPacketBytes == 0;
}

template <typename Buffers>
Work WorkOf(const Problem& problem, const Buffers& b, Workspace workspace) {
  Work work{};
  work.shape = problem.shape;
  work.element_bytes = problem.type == DataType::kFloat32 ? 4 : 2;
  work.phases = problem.phases;
  work.activation = problem.activation;
  work.masked = b.mask != nullptr;
  work.gated = b.gate != nullptr;
  work.workspace_bytes = AreAligned({workspace.data}) ? workspace.bytes : 0;
  if constexpr (std::is_same_v<Buffers, ForwardBuffers>) {
    work.direction = Direction::kForward;
    work.other_tensors = b.residual != nullptr;
    work.aligned = AreAligned({b.x, b.mask, b.residual, b.y});
  } else {
    work.direction = Direction::kBackward;
    work.other_tensors = (b.second_dy || b.residual) + (b.dz != nullptr);
    work.aligned = AreAligned({b.x, b.mask, b.dy, b.second_dy, b.gate, b.residual, b.dz, b.dx});
  }
  return work;
}

template <typename Buffers>
void Enqueue(const Problem& problem, const Buffers& buffers, Workspace workspace, const Plan& plan,
             void* stream) {
  LoadKernels();
  Launch(KernelFor<Buffers>(problem.type, plan.tiling.access),
         {problem, buffers, workspace.data, plan.tiling, plan.staging}, plan, stream);
}

}  // namespace bn::cuda
