// Runs one pass of the linear kernels without JAX, under any plan.
#pragma once

#include "cuda/linear/kernels.cuh"
#include "device_data.cuh"

namespace bn::harness {

enum class LinearPass { kMoments, kNormalise, kSums, kCorrect };

struct LinearCase {
  linear::Problem problem;
  LinearPass pass;
  int cotangents;  // Behind a residual; 0 means that there is none.
};

// One set of a case's buffers, as the backend asks for them, with the same values every time.
class LinearInstance {
  using Pass = LinearPass;

 public:
  explicit LinearInstance(const LinearCase& c) : case_(c) {
    const linear::Problem& problem = c.problem;
    const auto narrow = [&] { return pool_.Tensor(problem.type, problem.rows * problem.inputs); };
    const auto wide = [&](bool is_float = false) {
      return pool_.Tensor(problem.type, problem.rows * problem.channels, is_float);
    };
    const auto weights = [&] {
      return pool_.Random(problem.type, BytesOf(problem.type) * problem.inputs * problem.channels,
                          -0.2f, 0.2f);
    };
    const auto vector = [&](float typical = 1) { return pool_.Floats(problem.channels, typical); };
    linear::Buffers& b = buffers_;
    b = {narrow(), weights(), nullptr,  vector(),
         vector(), vector(),  vector(), vector(problem.rows)};
    b.dscale = vector();
    b.dbias = vector();
    b.products = pool_.Floats(Layout().size());
    for (const float** own : {&b.input_gain, &b.input_centre, &b.input_shift}) {
      *own = problem.input_activation ? pool_.Floats(problem.inputs) : nullptr;
    }
    const bool gated = c.cotangents && problem.activation.has_gate;
    const bool activates = problem.activation.index != 0;
    if (gated && (c.pass == Pass::kNormalise || c.pass == Pass::kSums))
      b.gate = pool_.Bytes(problem.rows * problem.channels / 8);
    if (c.pass == Pass::kNormalise) {
      b.residual = c.cotangents ? wide(problem.wide.residual) : nullptr;
      b.y = wide(problem.wide.y);
      b.copy = problem.wide.y ? wide() : nullptr;
    } else if (c.pass == Pass::kSums) {
      b.dy = wide(problem.wide.y);
      b.residual = c.cotangents && activates && !gated ? wide(problem.wide.residual) : nullptr;
      b.second_dy = c.cotangents == 2 && !b.residual ? wide() : nullptr;
      b.dz = c.cotangents ? wide(problem.wide.residual) : nullptr;
      const bool is_half = BytesOf(problem.type) == 2;
      b.direct = is_half && problem.inputs <= 64 && problem.channels <= 256 ? narrow() : nullptr;
      b.scaled = !b.direct && !b.dz && activates ? wide() : nullptr;
    } else if (c.pass == Pass::kCorrect) {
      b.direct = narrow();
      b.dx = narrow();
      b.dweights = weights();
    }
    bytes_ = pool_.bytes();
    workspace_ = {pool_.Floats(kWorkspaceBytes / 4), kWorkspaceBytes};
  }

  int64_t bytes() const { return bytes_; }
  linear::Work work() const {
    return linear::WorkOf(Backward(), case_.problem, buffers_, workspace_);
  }
  linear::SheetPlan PlanForward(const DeviceLimits& device) const {
    return buffers_.y ? linear::PlanNormalise(case_.problem, device)
                      : linear::PlanMoments(case_.problem, workspace_.bytes, device);
  }

  void Run(const linear::SheetPlan& plan, cudaStream_t stream) const {
    linear::Enqueue(case_.problem, buffers_, workspace_, plan, stream);
  }
  void Run(const linear::Plan& plan, cudaStream_t stream) const {
    linear::Enqueue(Backward(), case_.problem, buffers_, workspace_, plan, stream);
  }

  // Whether a run with `plan` overwrites the results with what `reference` holds.
  template <typename Plan>
  bool Reproduces(const LinearInstance& reference, const Plan& plan) const {
    const std::vector<Array> results = Results(), expected = reference.Results();
    Check(cudaMemset(workspace_.data, -1, workspace_.bytes), "poison");
    for (const Array& result : results) result.Poison();
    Run(plan, nullptr);
    const auto matches = [](const Array& a, const Array& b) {
      return a.Matches(b, a.type == DataType::kFloat32 ? 1e-4 : 1e-3);
    };
    return std::equal(results.begin(), results.end(), expected.begin(), matches);
  }

  // The same for a y that takes the place of its residual, which is lost.
  bool ReproducesInPlace(const LinearInstance& reference, const linear::SheetPlan& plan) const {
    linear::Buffers buffers = buffers_;
    Array y = Results()[0];
    y.data = buffers.y = const_cast<void*>(buffers.residual);
    linear::Enqueue(case_.problem, buffers, workspace_, plan, nullptr);
    return y.Matches(reference.Results()[0], 1e-4);
  }

 private:
  static constexpr int64_t kWorkspaceBytes = 20 << 20;

  linear::Pass Backward() const {
    return case_.pass == Pass::kSums ? linear::Pass::kSums : linear::Pass::kCorrect;
  }
  linear::Products Layout() const { return {case_.problem.inputs, case_.problem.channels}; }

  std::vector<Array> Results() const {
    const linear::Problem& problem = case_.problem;
    const linear::Buffers& b = buffers_;
    const int64_t narrow = problem.rows * problem.inputs;
    if (case_.pass == Pass::kMoments) return {{b.var, DataType::kFloat32, problem.channels}};
    if (case_.pass == Pass::kNormalise)
      return {{b.y, problem.wide.y ? DataType::kFloat32 : problem.type,
               problem.rows * problem.channels}};
    if (case_.pass == Pass::kCorrect)
      return {{b.dx, problem.type, narrow},
              {b.dweights, problem.type, problem.inputs * problem.channels}};
    std::vector<Array> results{{b.products, DataType::kFloat32, Layout().size()},
                               {b.dscale, DataType::kFloat32, problem.channels}};
    if (b.direct) results.push_back({b.direct, problem.type, narrow});
    return results;
  }

  LinearCase case_;
  Pool pool_;
  int64_t bytes_;
  Workspace workspace_{};
  linear::Buffers buffers_{};
};

}  // namespace bn::harness
