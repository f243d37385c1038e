#include "cuda/common/once.h"
#include "cuda/linear/kernels.cuh"
#include "error.h"

namespace bn::cuda::linear {
namespace {

Epilogue EpilogueOf(const Problem& problem, const Buffers& b) {
  using E = Epilogue;
  return Epilogue{problem.activation.index}
      .With(problem.wide)
      .With(E::kResidual, b.residual)
      .With(E::kGate, b.gate)
      .With(E::kBranch, b.branch)
      .With(E::kCopy, b.second_dy || b.copy)
      .With(E::kDz, b.dz);
}

void PlanAndEnqueue(Pass pass, const Problem& problem, const Buffers& buffers, Workspace workspace,
                    void* stream) {
  const Plan plan = ChoosePlan(WorkOf(pass, problem, buffers, workspace), CurrentDevice());
  Enqueue(pass, problem, buffers, workspace, plan, stream);
}

}  // namespace

void Enqueue(const Problem& problem, const Buffers& buffers, Workspace workspace,
             const SheetPlan& plan, void* stream) {
  LoadKernels();
  const SheetParameters p{problem, buffers, workspace.data, plan, EpilogueOf(problem, buffers)};
  if (buffers.y) return Launch(NormaliseKernel(problem.type), p, plan.grid(), stream);
  Launch(MomentsKernel(problem.type), p, plan.grid(), stream);
  Launch(MergeMomentsKernel(), p, {CeilDiv(problem.channels, kSmallWarps), kSmallThreads}, stream);
}

Work WorkOf(Pass pass, const Problem& problem, const Buffers& b, Workspace workspace) {
  Work work{pass, problem.rows, problem.inputs, problem.channels, BytesOf(problem.type)};
  work.workspace_bytes = workspace.bytes;
  work.loads_norm = b.input_gain != nullptr;
  const bool is_float = problem.type == DataType::kFloat32;
  const Wide wide = is_float ? Wide{true, true, true} : problem.wide;
  const int residual = b.residual ? 1 + wide.residual : 0;
  if (pass == Pass::kCorrect) {
    work.columns = problem.inputs;
    work.tensors = work.element_bytes;
  } else {
    work.activation_cost = problem.activation.cost;
    work.planes = 1 + wide.y + residual + (b.second_dy ? 1 + wide.copy : 0);
    work.tensors = work.planes + (b.dz ? 1 + wide.residual : 0) + (b.scaled ? 1 + is_float : 0);
    work.gated = b.gate != nullptr;
    work.repeats_product = !work.gated && problem.activation.index != kIndexOf<None>;
    work.direct = b.direct != nullptr;
    work.scaled = b.scaled != nullptr;
  }
  return work;
}

void Enqueue(Pass pass, const Problem& problem, const Buffers& buffers, Workspace workspace,
             const Plan& plan, void* stream) {
  LoadKernels();
  const Parameters p{problem, buffers, workspace.data, plan, EpilogueOf(problem, buffers)};
  const DataType type = problem.type;
  if (pass == Pass::kSums) {
    Launch(SumsKernel(type, buffers.input_gain), p, plan.grid(), stream);
    const int columns = problem.channels + problem.inputs + 1;
    Launch(MergeSumsKernel(type), p, {columns, kSmallThreads, kSmallThreads * kPacketBytes},
           stream);
  } else {
    const int input_tiles = CeilDiv(problem.inputs, kAlgebraTile);
    const int tiles =
        CeilDiv(problem.inputs + 1, kAlgebraTile) + CeilDiv(problem.channels, kAlgebraTile);
    constexpr int kBytes = kSmallWarps * kAlgebraTile * (kAlgebraTile + 1) * sizeof(float);
    Launch(AlgebraKernel(type), p, {input_tiles * tiles, kSmallThreads, kBytes}, stream);
    Launch(CorrectKernel(type), p, plan.grid(), stream);
  }
}

void LoadKernels() {
  OncePerDevice([](const DeviceLimits& device) {
    for (const DataType type : {DataType::kFloat16, DataType::kBFloat16, DataType::kFloat32}) {
      for (const SheetKernel kernel :
           {MomentsKernel(type), MergeMomentsKernel(), NormaliseKernel(type)}) {
        LoadKernel(kernel, device);
      }
      for (const Kernel kernel :
           {SumsKernel(type, false), SumsKernel(type, true), MergeSumsKernel(type),
            AlgebraKernel(type), CorrectKernel(type)}) {
        LoadKernel(kernel, device);
      }
    }
  });
}

void FindMoments(const Problem& problem, const Buffers& buffers, Workspace workspace,
                 void* stream) {
  Enqueue(problem, buffers, workspace, PlanMoments(problem, workspace.bytes, CurrentDevice()),
          stream);
}

void Normalise(const Problem& problem, const Buffers& buffers, void* stream) {
  Enqueue(problem, buffers, {}, PlanNormalise(problem, CurrentDevice()), stream);
}

void SumGradients(const Problem& problem, const Buffers& buffers, Workspace workspace,
                  void* stream) {
  PlanAndEnqueue(Pass::kSums, problem, buffers, workspace, stream);
}

void FinishGradients(const Problem& problem, const Buffers& buffers, Workspace workspace,
                     void* stream) {
  if (workspace.bytes < int64_t{problem.inputs} * (problem.inputs + 1) * 4) {
    throw InvalidArgument("the workspace must hold inputs * (inputs + 1) floats");
  }
  PlanAndEnqueue(Pass::kCorrect, problem, buffers, workspace, stream);
}

}  // namespace bn::cuda::linear
