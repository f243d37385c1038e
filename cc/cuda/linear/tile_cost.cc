// A model of a plan's running time, good for ranking the plans of one problem.
#include <algorithm>
#include <cmath>

#include "cuda/linear/tiles.h"

namespace bn::cuda::linear {

double EstimateMicroseconds(const Work& work, const DeviceLimits& device, const Plan& plan) {
  const bool is_sums = work.pass == Pass::kSums;
  const double tiles = CeilDiv(plan.tiles, plan.row_blocks);
  const double bytes = 2.0 * work.rows * (work.inputs + work.tensors * work.columns);
  const double bus = bytes / (0.85 * device.bytes_per_microsecond);
  const double steps =
      plan.depth / 16.0 * (work.pass == Pass::kCorrect ? 2 : !is_sums || work.repeats_product);
  const double band = steps * (is_sums           ? 45
                               : plan.bands == 2 ? 32
                                                 : 27) +
                      (work.pass == Pass::kMoments ? 55
                       : is_sums                   ? 220 + 40 * work.planes
                                                   : 110) *
                          work.activation_cost;
  const double x = 15.0 * plan.tile_rows / plan.input_rows;
  const double own = 120 + plan.bands * band + x;
  const double products = is_sums ? plan.tile_rows / 16.0 * (plan.strips * 28 + 10) : 0;
  const double waves = std::max<double>(plan.resident, 1.0 * plan.slices / device.multiprocessors);
  const double issue =
      waves * (own * plan.band_warps + products * (plan.warps - plan.band_warps)) / 4;
  const double path =
      (plan.overlaps ? std::max(2.5 * own, 2 * products) : 2.5 * own + 2 * products) +
      (plan.ahead == 1 ? 300 : 0);
  const double compute =
      (tiles * std::hypot(issue, path) + waves * (plan.bytes - plan.weights) / 25.0) / 1750;
  return std::hypot(bus, compute);
}

}  // namespace bn::cuda::linear
