// From a call's buffers to the planner's input, and from a plan to a running kernel.
#pragma once

#include <initializer_list>

#include "cuda/norm/kernel.cuh"
#include "cuda/planner/plan.h"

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
  work.element_bytes = BytesOf(problem.type);
  work.phases = problem.phases;
  work.activation_cost = problem.activation.cost;
  work.branched = b.branch != nullptr;
  work.wide = problem.wide.any();
  work.activates_first = b.input_bias != nullptr;
  work.merged_channels = problem.merged_channels;
  const Wide& wide = problem.wide;
  const int residual = b.residual ? 1 + wide.residual : 0;
  work.masked = b.mask != nullptr;
  work.gated = b.gate != nullptr;
  work.workspace_bytes = AreAligned({workspace.data}) ? workspace.bytes : 0;
  if constexpr (std::is_same_v<Buffers, ForwardBuffers>) {
    work.direction = Direction::kForward;
    work.rings = residual;
    work.other_tensors = work.rings + wide.y + (b.copy != nullptr);
    work.aligned = AreAligned({b.x, b.mask, b.residual, b.y, b.copy});
  } else {
    work.direction = Direction::kBackward;
    // The first ring is for the second half of a wide cotangent.
    work.rings = work.wide + residual + (b.second_dy ? 1 + wide.copy : 0);
    work.other_tensors = work.rings - work.wide + wide.y + (b.dz ? 1 + wide.residual : 0);
    work.aligned = AreAligned({b.x, b.mask, b.dy, b.second_dy, b.gate, b.residual, b.dz, b.dx});
  }
  return work;
}

template <typename Buffers>
void Enqueue(const Problem& problem, const Buffers& buffers, Workspace workspace, const Plan& plan,
             void* stream) {
  LoadKernels();
  const bool general =
      problem.activation.index >= BasicActivations::kSize || buffers.branch || problem.wide.any();
  Launch(buffers.input_bias ? ActivationFirstKernel<Buffers>(problem.type, problem.phases)
                            : KernelFor<Buffers>(problem.type, plan.tiling.access, general),
         {problem, buffers, workspace.data, plan.tiling, plan.staging}, plan.grid(), stream);
}

}  // namespace bn::cuda
