// Runs small cases of the streaming kernels twice, for compute-sanitizer, and compares the runs.
#include <cstdio>

#include "cuda/streaming/streaming.h"
#include "device_data.cuh"

using namespace bn::harness;

namespace {

Array GradientOf(const streaming::Problem& problem, Pool& memory) {
  constexpr int64_t kWorkspaceBytes = 1 << 16;
  const int entries = problem.groups * problem.channels;
  streaming::Buffers b{memory.Tensor(problem.type, problem.rows * entries)};
  for (const float** vector : {&b.scale, &b.bias, &b.mean, &b.var, &b.dy_sum, &b.dy_squares}) {
    *vector = memory.Floats(entries);
  }
  for (float** vector : {&b.y_mean, &b.dscale, &b.dbias}) *vector = memory.Floats(entries);
  b.dy = b.y = memory.Tensor(problem.type, problem.rows * entries);
  b.dx = memory.Tensor(problem.type, problem.rows * entries);
  b.workspace = {memory.Bytes(kWorkspaceBytes), kWorkspaceBytes};
  const Array dscale{b.dscale, DataType::kFloat32, entries};
  dscale.Poison();
  streaming::Forward(problem, b, nullptr);
  streaming::Backward(problem, b, nullptr);
  return dscale;
}

}  // namespace

int main() {
  constexpr int kShapes[][3] = {{1, 3001, 24}, {5, 49, 8}, {2, 130, 1048}};
  int turn = 0, faults = 0;
  for (const DataType type : {DataType::kFloat16, DataType::kBFloat16, DataType::kFloat32}) {
    for (const auto& [groups, rows, channels] : kShapes) {
      const streaming::Problem problem{groups, rows, channels, type, ActivationAt(turn++), 1e-5f};
      Pool first;
      Pool second;
      faults += !GradientOf(problem, first).Matches(GradientOf(problem, second), 0);
    }
  }
  std::printf("%d faults\n", faults);
  return faults != 0;
}
