#include "cuda/common/once.h"
#include "cuda/norm/batch_norm.h"
#include "cuda/norm/enqueue.cuh"
#include "cuda/norm/tiny.h"
#include "cuda/planner/choice.h"

namespace bn::cuda {
namespace {

template <typename Buffers>
void PlanAndEnqueue(const Problem& problem, const Buffers& buffers, Workspace workspace,
                    void* stream) {
  const Work work = WorkOf(problem, buffers, workspace);
  const DeviceLimits device = CurrentDevice();
  if (IsTiny(work, device)) return EnqueueTiny(problem, buffers, stream);
  Enqueue(problem, buffers, workspace, RememberedPlan(work, device), stream);
}

}  // namespace

void LoadKernels() {
  OncePerDevice([](const DeviceLimits& device) {
    for (const DataType type : {DataType::kFloat16, DataType::kBFloat16, DataType::kFloat32}) {
      for (const Access access : kAccesses) {
        for (const bool general : {false, true}) {
          LoadKernel(KernelFor<ForwardBuffers>(type, access, general), device);
          LoadKernel(KernelFor<BackwardBuffers>(type, access, general), device);
        }
      }
      for (const Phases phases : {Phases::kBoth, Phases::kReduce, Phases::kApply}) {
        LoadKernel(ActivationFirstKernel<ForwardBuffers>(type, phases), device);
        LoadKernel(ActivationFirstKernel<BackwardBuffers>(type, phases), device);
      }
    }
    LoadTinyKernels(device);
  });
}

void Forward(const Problem& problem, const ForwardBuffers& buffers, Workspace workspace,
             void* stream) {
  PlanAndEnqueue(problem, buffers, workspace, stream);
}

void Backward(const Problem& problem, const BackwardBuffers& buffers, Workspace workspace,
              void* stream) {
  PlanAndEnqueue(problem, buffers, workspace, stream);
}

}  // namespace bn::cuda
