// Runs small cases of the streaming kernels twice, for compute-sanitizer, and compares the runs.
#include <algorithm>
#include <cstdio>

#include "cuda/streaming/pieces.h"
#include "cuda/streaming/streaming.h"
#include "device_data.cuh"

using namespace bn::harness;

namespace {

// Each piece is twice as wide as the last, until the channels run out.
Pieces PiecesOf(const streaming::Problem& problem, Pool& memory) {
  Pieces pieces{};
  for (int left = problem.channels; left > 0; left -= pieces.channels[pieces.count++]) {
    const int channels = pieces.channels[pieces.count] = std::min(8 << pieces.count, left);
    const int64_t elements = problem.groups * problem.rows * channels;
    pieces.x[pieces.count] = memory.Tensor(problem.type, elements);
    pieces.dx[pieces.count] = memory.Tensor(problem.type, elements);
  }
  return pieces;
}

Array GradientOf(const streaming::Problem& problem, bool in_pieces, Pool& memory) {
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
  if (in_pieces) {
    const Pieces pieces = PiecesOf(problem, memory);
    streaming::ForwardOnPieces(problem, pieces, b, nullptr);
    streaming::BackwardOnPieces(problem, pieces, b, nullptr);
  } else {
    streaming::Forward(problem, b, nullptr);
    streaming::Backward(problem, b, nullptr);
  }
  return dscale;
}

}  // namespace

int main() {
  constexpr int kShapes[][3] = {{1, 3001, 24}, {5, 49, 8}, {2, 130, 1048}};
  int turn = 0, faults = 0;
  for (const DataType type : {DataType::kFloat16, DataType::kBFloat16, DataType::kFloat32}) {
    for (const auto& [groups, rows, channels] : kShapes) {
      const streaming::Problem problem{groups, rows, channels, type, ActivationAt(turn++), 1e-5f};
      for (const bool in_pieces : {false, true}) {
        Pool first;
        Pool second;
        const Array once = GradientOf(problem, in_pieces, first);
        faults += !once.Matches(GradientOf(problem, in_pieces, second), 0);
      }
    }
  }
  std::printf("%d faults\n", faults);
  return faults != 0;
}
