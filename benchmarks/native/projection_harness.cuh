// Runs the projection kernels without JAX, backward under any plan.
#pragma once

#include "cuda/projection/plan.h"
#include "device_data.cuh"

namespace bn::harness {

// One set of a problem's buffers, with the same values every time.
class ProjectionInstance {
 public:
  static constexpr int64_t kWorkspaceBytes = 20 << 20;

  ProjectionInstance(const projection::Problem& problem, int piece_channels) : problem_(problem) {
    const auto tensor = [&](int64_t width) {
      return pool_.Tensor(problem.type, problem.rows * width);
    };
    projection::Buffers& b = buffers_;
    for (int left = problem.inputs; left > 0; left -= b.pieces.channels[b.pieces.count++]) {
      const int width = b.pieces.channels[b.pieces.count] = std::min(piece_channels, left);
      b.pieces.x[b.pieces.count] = tensor(width);
      b.pieces.dx[b.pieces.count] = tensor(width);
    }
    b.dy = tensor(problem.channels);
    b.y = tensor(problem.channels);
    bytes_ = pool_.bytes();
    const int weights = problem.inputs * problem.channels;
    b.weights = pool_.Floats(weights, 0.1f);
    b.dweights = pool_.Floats(weights);
    forward_weights_ = pool_.Tensor(problem.type, weights);
    for (auto* v : {&b.scale, &b.bias, &b.mean, &b.var}) *v = pool_.Floats(problem.inputs);
    for (auto* v : {&b.dscale, &b.dbias}) *v = pool_.Floats(problem.inputs);
    for (auto* v : {&b.gain, &b.shift, &b.dy_sum, &b.dy_squares})
      *v = pool_.Floats(problem.channels);
    for (auto* v : {&b.y_mean, &b.y_var, &b.y_count}) *v = pool_.Floats(problem.channels);
    b.workspace = {pool_.Floats(kWorkspaceBytes / 4), kWorkspaceBytes};
  }

  int64_t bytes() const { return bytes_; }

  // With no plan, it runs forward.
  void Run(const std::optional<projection::Plan>& plan, cudaStream_t stream) const {
    if (plan) return projection::Backward(problem_, *plan, buffers_, stream);
    projection::Buffers buffers = buffers_;
    buffers.weights = forward_weights_;
    projection::Forward(problem_, buffers, stream);
  }

  // Whether a run overwrites the results with what `reference` holds.
  bool Reproduces(const ProjectionInstance& reference,
                  const std::optional<projection::Plan>& plan) const {
    const std::vector<Array> results = Results(!plan), expected = reference.Results(!plan);
    Check(cudaMemset(buffers_.workspace.data, -1, kWorkspaceBytes), "poison");
    for (const Array& result : results) result.Poison();
    Run(plan, nullptr);
    const auto matches = [](const Array& a, const Array& b) { return a.Matches(b, 1e-4); };
    return std::equal(results.begin(), results.end(), expected.begin(), matches);
  }

 private:
  std::vector<Array> Results(bool is_forward) const {
    const projection::Buffers& b = buffers_;
    const int64_t rows = problem_.rows;
    if (is_forward) return {{b.y, problem_.type, rows * problem_.channels}};
    return {{b.pieces.dx[0], problem_.type, rows * b.pieces.channels[0]},
            {b.dweights, DataType::kFloat32, problem_.inputs * problem_.channels},
            {b.dscale, DataType::kFloat32, problem_.inputs}};
  }

  projection::Problem problem_;
  Pool pool_;
  int64_t bytes_;
  projection::Buffers buffers_{};
  const void* forward_weights_;
};

}  // namespace bn::harness
