// One pass of a depthwise layer on random data.
#pragma once

#include <vector>

#include "cuda/depthwise/depthwise.h"
#include "device_data.cuh"

namespace bn::harness {

using depthwise::Pass;

inline constexpr int64_t kDepthwiseWorkspace = 6 << 20;

// Padded as "SAME".
inline depthwise::Axis SameAxis(int length, int size, int stride, int dilation = 1) {
  const int outputs = CeilDiv(length, stride);
  const int padding = (outputs - 1) * stride + (size - 1) * dilation + 1 - length;
  return {length, outputs, size, stride, dilation, std::max(padding, 0) / 2};
}

class DepthwiseInstance {
 public:
  DepthwiseInstance(const depthwise::Problem& problem, Pass pass) : problem_(problem), pass_(pass) {
    const int64_t channels = problem.channels;
    const int64_t xs = channels * problem.images * problem.rows.length * problem.columns.length;
    const int64_t ys = channels * problem.images * problem.rows.outputs * problem.columns.outputs;
    const auto result = [&](int64_t count, bool is_written) {
      float* const data = pool_.Floats(count);
      if (is_written) results_.push_back({data, DataType::kFloat32, count});
      return data;
    };
    depthwise::Buffers& b = buffers_;
    b.x = pool_.Tensor(problem.type, xs);
    b.y = pool_.Tensor(problem.type, ys);
    b.taps = pool_.Floats(problem.taps() * channels, 2.0f / problem.taps());
    for (const float** vector :
         {&b.scale, &b.bias, &b.mean, &b.var, &b.gain, &b.shift, &b.dy_sum, &b.dy_squares}) {
      *vector = pool_.Floats(channels);
    }
    for (float** vector : {&b.y_mean, &b.y_var, &b.y_count}) {
      *vector = result(channels, pass == Pass::kForward && problem.measures);
    }
    b.workspace = {pool_.Bytes(kDepthwiseWorkspace), kDepthwiseWorkspace};
    if (pass == Pass::kForward) {
      results_.push_back({b.y, problem.type, ys});
      return;
    }
    b.dy = pool_.Tensor(problem.type, ys);
    results_.push_back({b.dx = pool_.Tensor(problem.type, xs), problem.type, xs});
    b.dtaps = result(problem.taps() * channels, true);
    b.dscale = result(channels, problem.normalises);
    b.dbias = result(channels, problem.normalises);
    b.dshift = result(channels, problem.finishes);
  }

  int64_t tensor_bytes() const { return pool_.bytes() - kDepthwiseWorkspace; }

  void Run(const depthwise::Plan& plan, cudaStream_t stream) const {
    const auto run = pass_ == Pass::kForward ? depthwise::Forward : depthwise::Backward;
    run(problem_, plan, buffers_, stream);
  }

  // Whether it gives what another instance holds.
  bool Reproduces(const DepthwiseInstance& other, const depthwise::Plan& plan,
                  double tolerance) const {
    for (const Array& array : results_) array.Poison();
    Run(plan, nullptr);
    return std::equal(results_.begin(), results_.end(), other.results_.begin(),
                      [&](const Array& a, const Array& b) { return a.Matches(b, tolerance); });
  }

 private:
  depthwise::Problem problem_;
  Pass pass_;
  Pool pool_;
  depthwise::Buffers buffers_{};
  std::vector<Array> results_;
};

}  // namespace bn::harness
