// Runs the batch-norm kernels without JAX, under any geometry.
#pragma once

#include "cuda/norm/enqueue.cuh"
#include "cuda/planner/choice.h"
#include "device_data.cuh"

namespace bn::harness {

struct Case {
  Problem problem;
  Direction direction;
  int cotangents;  // Behind a residual; 0 means that there is none.
  bool masked;
  bool branched = false;
  bool activates_first = false;
};

// One set of a case's buffers, filled with the same values every time.
class Instance {
 public:
  explicit Instance(const Case& c) : case_(c) {
    const Shape& shape = c.problem.shape;
    const Activation activation = c.problem.activation;
    const Wide wide = c.problem.wide;
    const bool gated = c.cotangents && activation.has_gate &&
                       (shape.inner > 1 ? shape.inner : shape.channels) % 8 == 0;
    const bool applies_only = c.problem.phases == Phases::kApply;
    workspace_ = {pool_.Floats(kWorkspaceBytes / 4), kWorkspaceBytes};
    auto* gate = gated ? pool_.Bytes(shape.elements() / 8) : nullptr;
    const auto* mask = c.masked ? pool_.Bytes(shape.elements() / shape.channels) : nullptr;
    const auto* branch = reinterpret_cast<BranchWord*>(
        c.branched ? pool_.Floats(shape.groups * shape.outer) : nullptr);
    if (c.direction == Direction::kForward) {
      const bool adds = c.cotangents && c.problem.phases != Phases::kReduce;
      forward_ = {Tensor(),
                  mask,
                  PerChannel(),
                  PerChannel(),
                  adds ? Tensor(wide.residual) : nullptr,
                  PerChannel(),
                  PerChannel(),
                  PerChannel(),
                  Tensor(wide.y),
                  adds ? gate : nullptr,
                  branch,
                  wide.y && c.cotangents == 2 ? Tensor() : nullptr,
                  c.activates_first ? PerChannel() : nullptr,
                  c.problem.merged_channels > 1 ? PerChannel() : nullptr,
                  c.problem.merged_channels > 1 ? PerChannel() : nullptr};
      return;
    }
    const bool stores_dz = c.cotangents && !applies_only;
    const bool needs_residual = stores_dz && activation.index != 0 && !gated;
    if (c.cotangents && applies_only) case_.problem.activation = {};
    backward_ = {Tensor(),
                 mask,
                 PerChannel(),
                 PerChannel(),
                 PerChannel(),
                 PerChannel(),
                 PerChannel(shape.outer * shape.inner),
                 Tensor(wide.y),
                 stores_dz && c.cotangents == 2 && !needs_residual ? Tensor() : nullptr,
                 stores_dz ? gate : nullptr,
                 needs_residual ? Tensor(wide.residual) : nullptr,
                 PerChannel(),
                 PerChannel(),
                 stores_dz ? Tensor(wide.residual) : nullptr,
                 Tensor(),
                 branch,
                 c.activates_first ? PerChannel() : nullptr,
                 c.activates_first ? PerChannel() : nullptr};
  }

  int64_t bytes() const { return pool_.bytes() - kWorkspaceBytes; }

  Work work() const {
    return IsForward() ? WorkOf(case_.problem, forward_, workspace_)
                       : WorkOf(case_.problem, backward_, workspace_);
  }

  void Run(const Plan& plan, cudaStream_t stream) const {
    IsForward() ? Enqueue(case_.problem, forward_, workspace_, plan, stream)
                : Enqueue(case_.problem, backward_, workspace_, plan, stream);
  }

  // As a custom call runs it.
  void Run() const {
    IsForward() ? Forward(case_.problem, forward_, workspace_, nullptr)
                : Backward(case_.problem, backward_, workspace_, nullptr);
  }

  // The workspace too, where the last run's messages would pass for this one's.
  void PoisonResult() const {
    Check(cudaMemset(workspace_.data, -1, workspace_.bytes), "poison");
    Result().Poison();
  }

  // Whether a run with `plan` overwrites the last result with what `reference` holds.
  bool Reproduces(const Instance& reference, const Plan& plan) const {
    PoisonResult();
    Run(plan, nullptr);
    return Matches(reference);
  }

  bool Matches(const Instance& reference) const {
    // How much of a general kernel's dx is rounded twice depends on what the chip holds.
    const bool is_general = case_.problem.activation.index >= BasicActivations::kSize ||
                            case_.branched || case_.masked || case_.problem.wide.any();
    const double half_tolerance = is_general && !IsForward() ? 1.0 / 256 : 1e-3;
    return Result().Matches(reference.Result(),
                            case_.problem.type == DataType::kFloat32 ? 1e-5 : half_tolerance);
  }

 private:
  static constexpr int64_t kWorkspaceBytes = 1 << 20;

  bool IsForward() const { return case_.direction == Direction::kForward; }

  Array Result() const {
    const Problem& problem = case_.problem;
    if (problem.phases == Phases::kReduce) {
      return {IsForward() ? forward_.var : backward_.dscale, DataType::kFloat32,
              problem.shape.groups * problem.shape.channels};
    }
    if (!IsForward()) return {backward_.dx, problem.type, problem.shape.elements()};
    return {forward_.y, problem.wide.y ? DataType::kFloat32 : problem.type,
            problem.shape.elements()};
  }

  void* Tensor(bool wide = false) {
    return pool_.Tensor(case_.problem.type, case_.problem.shape.elements(), wide);
  }

  float* PerChannel(float typical = 1) {
    return pool_.Floats(case_.problem.shape.groups * case_.problem.shape.channels, typical);
  }

  Case case_;
  Pool pool_;
  Workspace workspace_{};
  ForwardBuffers forward_{};
  BackwardBuffers backward_{};
};

}  // namespace bn::harness
