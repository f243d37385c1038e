// Runs small cases of the pool kernels twice, for compute-sanitizer, and compares the two runs.
#include <cstdio>

#include "cuda/pool/pooled_norm.h"
#include "device_data.cuh"

using namespace bn::harness;

namespace {

constexpr pool::Axis kAxes[] = {{12, 6, 3, 1}, {7, 3, 2, 0}, {5, 4, 3, 2}, {1, 1, 3, 1}};

Array InputGradientOf(const pool::Problem& problem, Pool& memory) {
  const int channels = problem.channels;
  const int64_t inputs = problem.images * problem.rows.length * problem.columns.length * channels;
  const int64_t outputs =
      problem.images * problem.rows.windows * problem.columns.windows * channels;
  pool::Buffers buffers{};
  buffers.x = memory.Tensor(problem.type, inputs);
  for (const float** vector : {&buffers.scale, &buffers.bias, &buffers.mean, &buffers.var,
                               &buffers.count, &buffers.dscale, &buffers.dbias}) {
    *vector = memory.Floats(channels);
  }
  buffers.dy = buffers.y = memory.Tensor(problem.type, outputs, problem.wide);
  buffers.winners = memory.Bytes(outputs);
  buffers.parts = 3;
  buffers.partial_sums = memory.Floats(buffers.parts * 2 * channels);
  const Array dx{buffers.dx = memory.Tensor(problem.type, inputs), problem.type, inputs};
  dx.Poison();
  pool::Normalise(problem, buffers, nullptr);
  pool::GradientSums(problem, buffers, nullptr);
  pool::InputGradient(problem, buffers, nullptr);
  return dx;
}

}  // namespace

int main() {
  int faults = 0;
  for (const DataType type : {DataType::kFloat16, DataType::kBFloat16, DataType::kFloat32}) {
    for (int turn = 0; turn < 4; ++turn) {
      const bool wide = turn % 2 == 1 && type != DataType::kFloat32;
      const pool::Problem problem{3,    kAxes[turn], kAxes[(turn + 1) % 4],  8 + 32 * turn,
                                  type, wide,        ActivationAt(turn % 3), 1e-5f};
      Pool first;
      Pool second;
      faults += !InputGradientOf(problem, first).Matches(InputGradientOf(problem, second), 0);
    }
  }
  std::printf("%d faults\n", faults);
  return faults != 0;
}
