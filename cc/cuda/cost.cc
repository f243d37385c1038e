#include "cuda/cost.h"

#include <algorithm>
#include <cmath>

namespace bn::cuda {

double EstimateMicroseconds(const Work& work, const DeviceLimits& device, const Plan& plan) {
  const Tiling& tiling = plan.tiling;
  const bool forward = work.direction == Direction::kForward;
  const double staged = forward ? 1 : 2;
  const double tensors = staged + (work.phases != Phases::kReduce) + work.other_tensors;
  const double tensor_bytes = static_cast<double>(work.shape.elements()) * work.element_bytes;
  const int resident = device.multiprocessors * plan.blocks_per_multiprocessor;
  const double waves = static_cast<double>(tiling.rounds) * std::ceil(1.0 * plan.blocks / resident);

  double reread = 0;
  if (work.phases == Phases::kBoth) {
    const int steps = plan.staging.first_step_left_in_ring - plan.staging.pinned_steps;
    const double spilled = staged * tensor_bytes * std::max(steps, 0) / tiling.steps;
    reread = std::max(0.2 * spilled, spilled - 0.4 * device.l2_bytes * waves);
  }
  const double run_bytes = 1.0 * tiling.run_granules * tiling.granule * work.element_bytes;
  const double waste = tiling.slices_per_group.value() == 1
                           ? 1
                           : std::max(1.0, (tiling.rounds > 1 ? 72 : 40) / run_bytes);
  const double bus =
      (tensors * tensor_bytes + reread) * waste / (0.9 * device.bytes_per_microsecond);
  const double step = (tiling.granule == 1              ? 1.0
                       : tiling.access == Access::kRows ? 0.11
                                                        : 0.19) *
                      tensors;
  const double barrier =
      plan.cooperative ? 2 + 3e-4 * tiling.team_size * tiling.slice_channels.value() : 0;
  return std::max(bus, waves * tiling.steps * step) + waves * (1.5 + barrier);
}

}  // namespace bn::cuda
