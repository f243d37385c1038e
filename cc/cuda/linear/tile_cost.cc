// A model of a plan's running time, good for ranking the plans of one problem.
#include <algorithm>
#include <cmath>

#include "cuda/linear/tiles.h"

namespace bn::cuda::linear {

double EstimateMicroseconds(const Work& work, const DeviceLimits& device, const Plan& plan) {
  const double tiles = CeilDiv(plan.tiles, plan.row_blocks);
  const double bytes = 2.0 * work.rows * (work.inputs + work.tensors * work.columns);
  const double bus = bytes / (0.85 * device.bytes_per_microsecond);
  const double elements = 1.0 * plan.tile_rows * plan.slice_columns;
  const double busy = 1.0 * plan.column_warps * plan.row_warps * plan.resident / kMostWarps;
  const double clocks = elements * (plan.depth / 900.0 + 0.1 / busy) + plan.first_plane / 40.0;
  const double exposed = plan.stages == 1 ? 2000 : plan.stages == 2 ? 700 : 400;
  const double waves = std::max<double>(plan.resident, 1.0 * plan.slices / device.multiprocessors);
  const double compute = tiles * (waves * clocks + exposed) / 1750;
  return std::sqrt(bus * bus + compute * compute);
}

}  // namespace bn::cuda::linear
