#include "cuda/linear/sheets.h"

#include <algorithm>
#include <utility>

#include "error.h"

namespace bn::cuda::linear {
namespace {

constexpr int kFloatBytes = sizeof(float);

// `tables` is for each channel, in floats.
SheetPlan LayOut(const Problem& problem, int groups, int most_columns, int tables) {
  SheetPlan plan{groups};
  plan.sheets = CeilDiv(problem.channels, most_columns);
  plan.columns = RoundUp(CeilDiv(problem.channels, plan.sheets), kWarpColumns);
  plan.row_bytes = problem.inputs * BytesOf(problem.type);
  plan.stretches = CeilDiv(plan.row_bytes, kStretchBytes);
  const int depth_bytes = plan.stretches * kStretchBytes;
  const auto append = [&](int bytes) { return std::exchange(plan.bytes, plan.bytes + bytes); };
  // Hopper's product always reads 128 columns.
  append(plan.columns * depth_bytes + (kSheetColumns - plan.columns) * kPacketBytes);
  plan.queues = append(groups * kGroupWarps * kQueueSlots * kSlotBytes);
  plan.channel_table = append(tables * kSheetColumns * kFloatBytes);
  const bool has_norm = problem.input_activation.has_value();
  plan.input_table = append(has_norm * depth_bytes / BytesOf(problem.type) * kPacketBytes);
  return plan;
}

// `lay_out(groups, most_columns)` gives the candidates. Wide sheets matter most, since each reads
// x.
template <typename Lay>
SheetPlan Choose(const Problem& problem, int most_groups, int64_t most_row_blocks,
                 const DeviceLimits& device, Lay lay_out) {
  const int64_t tiles = CeilDiv(problem.rows, kGroupRows);
  for (int columns = kSheetColumns; columns > 0; columns -= kWarpColumns) {
    for (int groups = most_groups; groups >= kWritingGroups; --groups) {
      SheetPlan plan = lay_out(groups, columns);
      if (plan.bytes > device.shared_bytes || tiles > kMostTiles || most_row_blocks < 1) continue;
      const int64_t resident = std::max(1, device.multiprocessors / plan.sheets);
      plan.row_blocks = std::min({resident, CeilDiv(tiles, groups), most_row_blocks});
      plan.tiles = tiles;
      plan.tile_step = groups * plan.row_blocks;
      plan.last_rows = problem.rows - (tiles - 1) * kGroupRows;
      return plan;
    }
  }
  throw InvalidArgument("this layer does not fit shared memory or the workspace");
}

}  // namespace

SheetPlan PlanMoments(const Problem& problem, int64_t workspace_bytes, const DeviceLimits& device) {
  const int64_t summaries = workspace_bytes / kPacketBytes / problem.channels;
  return Choose(problem, kMeasuringGroups, summaries, device, [&](int groups, int columns) {
    return LayOut(problem, groups, columns, groups * kGroupWarps);
  });
}

SheetPlan PlanNormalise(const Problem& problem, const DeviceLimits& device) {
  return Choose(problem, kWritingGroups, kMostTiles, device,
                [&](int groups, int columns) { return LayOut(problem, groups, columns, 3); });
}

}  // namespace bn::cuda::linear
