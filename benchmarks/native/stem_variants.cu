// Runs small cases of the stem's kernels twice, for compute-sanitizer, and compares the runs.
#include <cstdio>

#include "cuda/stem/stem.h"
#include "device_data.cuh"

using namespace bn::harness;

namespace {

// y is its own cotangent.
Array GradientOf(const stem::Problem& problem, Pool& memory) {
  const stem::Axis &rows = problem.rows, &columns = problem.columns;
  const int64_t workspace_bytes = 2 * problem.weights() * sizeof(float);
  stem::Buffers b{
      memory.Tensor(problem.type, problem.images * rows.length * columns.length * problem.inputs),
      memory.Floats(problem.weights())};
  b.dy = b.y = memory.Tensor(problem.type,
                             problem.images * rows.outputs * columns.outputs * problem.channels);
  b.dweights = memory.Floats(problem.weights());
  b.workspace = {memory.Bytes(workspace_bytes), workspace_bytes};
  const Array dweights{b.dweights, DataType::kFloat32, problem.weights()};
  dweights.Poison();
  stem::Forward(problem, b, nullptr);
  stem::Backward(problem, b, nullptr);
  return dweights;
}

}  // namespace

int main() {
  const stem::Problem shapes[] = {{2, {21, 11, 7, 2, 3}, {37, 19, 7, 2, 3}, 3, 64},
                                  {3, {5, 5, 3, 1, 1}, {141, 141, 3, 1, 1}, 3, 24},
                                  {140, {8, 2, 4, 4, 0}, {13, 3, 4, 4, 0}, 1, 104}};
  int faults = 0;
  for (const DataType type : {DataType::kFloat16, DataType::kBFloat16, DataType::kFloat32}) {
    for (stem::Problem problem : shapes) {
      problem.type = type;
      Pool first;
      Pool second;
      faults += !GradientOf(problem, first).Matches(GradientOf(problem, second), 0);
    }
  }
  std::printf("%d faults\n", faults);
  return faults != 0;
}
