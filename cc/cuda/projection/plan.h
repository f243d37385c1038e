// How the backward kernel divides its work. Needs no GPU.
//
// A block owns a *slice* of the inputs, with its weights and their gradient, and takes every
// `row_blocks`-th *tile* of rows through a ring of *stages*. A warp has four packets of 32 rows.
#pragma once

#include <vector>

#include "cuda/common/device.h"
#include "cuda/projection/projection.h"

namespace bn::cuda::projection {

inline constexpr int kRowsOfWarp = 32;

// On a multiprocessor: what the registers allow, beside the weights' gradient.
BN_HOST_DEVICE constexpr int MostWarps(int element_bytes, int groups) {
  return (element_bytes == 4 ? 12 : 8) + (2 * groups <= element_bytes ? 4 : 0);
}

// Rows are an odd number of packets apart, so that any eight lie in different banks.
BN_HOST_DEVICE constexpr int PitchOfY(int element_bytes, int groups) {
  return groups * kGroupChannels * element_bytes + kPacketBytes;
}

BN_HOST_DEVICE constexpr int FloatsInRowOfTotals(int groups) { return groups * kGroupChannels + 8; }

struct Plan {
  int column_warps;
  int row_warps;
  int stages;
  int resident;  // Blocks on each multiprocessor.

  int slice_inputs;
  int slices;
  int tile_rows;
  int tiles;
  int row_blocks;
  int x_pitch;

  // Byte offsets. The stages start at zero, and each with its tile of x.
  int dy;
  int y;
  int stage_bytes;
  int weights;
  int affine;
  int vectors;
  int bytes;

  Grid grid() const {
    return {slices * row_blocks, column_warps * row_warps * kWarpThreads, bytes};
  }
};

std::vector<Plan> CandidatePlans(const Problem& problem, const DeviceLimits& device,
                                 int64_t workspace_bytes);

double EstimateMicroseconds(const Problem& problem, const DeviceLimits& device, const Plan& plan);

// The same arguments give the same plan, and so the same order of summation.
Plan ChoosePlan(const Problem& problem, const DeviceLimits& device, int64_t workspace_bytes);

}  // namespace bn::cuda::projection
