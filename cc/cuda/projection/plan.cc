#include "cuda/projection/plan.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "error.h"

namespace bn::cuda::projection {
namespace {

constexpr int kMostStages = 3;

int InputsOfWarp(const Problem& problem) { return 4 * kPacketBytes / BytesOf(problem.type); }

Plan LaidOut(const Problem& problem, int column_warps, int row_warps, int stages) {
  constexpr int kFloatBytes = sizeof(float);
  const int y_pitch = PitchOfY(BytesOf(problem.type), problem.groups());
  Plan plan{};
  plan.column_warps = column_warps;
  plan.row_warps = row_warps;
  plan.stages = stages;
  plan.slice_inputs = column_warps * InputsOfWarp(problem);
  plan.slices = CeilDiv(problem.inputs, plan.slice_inputs);
  plan.tile_rows = row_warps * kRowsOfWarp;
  plan.tiles = CeilDiv(problem.rows, plan.tile_rows);
  plan.x_pitch = (4 * column_warps + 1) * kPacketBytes;
  plan.dy = plan.tile_rows * plan.x_pitch;
  plan.y = plan.dy + plan.tile_rows * y_pitch;
  plan.stage_bytes = plan.y + problem.measures * plan.tile_rows * y_pitch;

  const auto append = [&](int bytes) { return std::exchange(plan.bytes, plan.bytes + bytes); };
  append(stages * plan.stage_bytes);
  plan.weights = append(plan.slice_inputs * y_pitch);
  plan.affine = append(3 * plan.slice_inputs * kFloatBytes);
  plan.vectors = append(3 * problem.groups() * kGroupChannels * kFloatBytes);
  // At the end, the warps add up their sums over all of that.
  plan.bytes =
      std::max(plan.bytes, plan.slice_inputs * FloatsInRowOfTotals(problem.groups()) * kFloatBytes);
  return plan;
}

}  // namespace

std::vector<Plan> CandidatePlans(const Problem& problem, const DeviceLimits& device,
                                 int64_t workspace_bytes) {
  const int all_columns = CeilDiv(problem.inputs, InputsOfWarp(problem));
  const int most_warps = MostWarps(BytesOf(problem.type), problem.groups());
  const int64_t most_parts = workspace_bytes / (problem.gradient_floats() * sizeof(float));
  std::vector<Plan> plans;
  for (int column_warps = 1; column_warps <= std::min(all_columns, most_warps); ++column_warps) {
    // A narrower slice would do, with no more of them.
    if (CeilDiv(all_columns, CeilDiv(all_columns, column_warps)) < column_warps) continue;
    for (int row_warps = most_warps / column_warps; row_warps > 0; row_warps /= 2) {
      for (int stages = 2; stages <= kMostStages; ++stages) {
        Plan plan = LaidOut(problem, column_warps, row_warps, stages);
        plan.resident =
            std::min(most_warps / (column_warps * row_warps), device.BlocksWithShared(plan.bytes));
        const int64_t row_blocks =
            std::max(1, device.multiprocessors * plan.resident / plan.slices);
        plan.row_blocks = static_cast<int>(std::min({row_blocks, most_parts, int64_t{plan.tiles}}));
        if (plan.resident > 0 && plan.row_blocks > 0) plans.push_back(plan);
      }
    }
  }
  return plans;
}

// The constants are fitted to what benchmarks/native/projection_sweep.cu measures on an H100.
double EstimateMicroseconds(const Problem& problem, const DeviceLimits& device, const Plan& plan) {
  constexpr double kClocksPerMicrosecond = 1750;
  constexpr int kSchedulers = 4;
  const int bytes = BytesOf(problem.type), planes = 1 + problem.measures;
  const int waves = CeilDiv(plan.slices * plan.row_blocks, device.multiprocessors);
  const double warp = 284 * problem.activation.cost / bytes +
                      problem.groups() * (65 + 64.0 * planes * bytes / plan.column_warps);
  // The warps of one block all want the same unit at the same time.
  const int turns = CeilDiv(waves * plan.column_warps * plan.row_warps, kSchedulers);
  const double tile = warp * (turns * (1 + 1.7 / waves) + 1.8);
  const double computing = CeilDiv(plan.tiles, plan.row_blocks) * tile / kClocksPerMicrosecond;
  // Slices after the first find y and its cotangent in L2.
  const double row = 2 * problem.inputs + planes * problem.channels * (0.77 + 0.23 * plan.slices);
  const double moving = row * bytes * problem.rows / (0.72 * device.bytes_per_microsecond);
  const double merging =
      12.4 * plan.row_blocks * problem.gradient_floats() / device.bytes_per_microsecond;
  return std::cbrt(std::pow(computing, 3) + std::pow(moving, 3)) + merging + plan.stages;
}

Plan ChoosePlan(const Problem& problem, const DeviceLimits& device, int64_t workspace_bytes) {
  const std::vector<Plan> plans = CandidatePlans(problem, device, workspace_bytes);
  if (plans.empty())
    throw InvalidArgument("this layer does not fit shared memory or the workspace");
  return *std::min_element(plans.begin(), plans.end(), [&](const Plan& a, const Plan& b) {
    return EstimateMicroseconds(problem, device, a) < EstimateMicroseconds(problem, device, b);
  });
}

}  // namespace bn::cuda::projection
