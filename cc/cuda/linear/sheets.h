// How the forward kernels divide their work. Needs no GPU.
//
// A block keeps a *sheet* of up to 128 of the weights' columns in shared memory. Its *groups* of
// four warps each take tiles of 64 rows at their own pace, so one multiplies while another stores.
// A warp fetches its own band of a tile, one *stretch* of each row at a time.
#pragma once

#include "cuda/common/device.h"
#include "cuda/linear/tiles.h"

namespace bn::cuda::linear {

inline constexpr int kSheetColumns = 128;
inline constexpr int kGroupWarps = 4;
inline constexpr int kGroupThreads = kGroupWarps * kWarpThreads;
inline constexpr int kGroupRows = kGroupWarps * kBandRows;
inline constexpr int kStretchBytes = kLineBytes;
// A warp has so many stretches under way.
inline constexpr int kQueueSlots = 3;
inline constexpr int kSlotBytes = kBandRows * kStretchBytes;

// As many as the registers allow.
inline constexpr int kMeasuringGroups = 3;
inline constexpr int kWritingGroups = 2;

struct SheetPlan {
  int groups;
  int columns;
  int sheets;
  int row_blocks;
  int tiles;
  int tile_step;
  int last_rows;
  int row_bytes;
  int stretches;

  // Byte offsets. The sheet starts at zero.
  int queues;
  int channel_table;
  int input_table;
  int bytes;

  Grid grid() const { return {sheets * row_blocks, groups * kGroupThreads, bytes}; }
};

// Each block leaves its channels' summaries in the workspace, which may therefore limit them.
SheetPlan PlanMoments(const Problem& problem, int64_t workspace_bytes, const DeviceLimits& device);
SheetPlan PlanNormalise(const Problem& problem, const DeviceLimits& device);

}  // namespace bn::cuda::linear
