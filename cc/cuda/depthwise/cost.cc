// Estimates a plan's time.
#include <algorithm>
#include <cmath>

#include "cuda/depthwise/plan.h"

namespace bn::cuda::depthwise {

double EstimatedMicroseconds(const Problem& problem, Pass pass, const DeviceLimits& device,
                             const Plan& plan) {
  const bool is_backward = pass == Pass::kBackward;
  const Tiling& tiling = plan.tiling;
  const double warps = plan.threads / 32.0;
  const int height = StripHeight(pass, problem.rows.size, problem.rows.stride);
  const double item = is_backward ? (38.0 * problem.taps() / problem.columns.stride / height + 80 + 220 * problem.normalises) * height
                                  : (22.0 * problem.taps() + 110) * height;
  const auto copies = [&](const Region& r) { return r.rows ? r.rows * r.columns.value() * plan.packets.value() / 32.0 : 0; };
  const double staged = copies(plan.windows) * (is_backward ? 75 : 10 + 65 * problem.normalises) + copies(plan.own) * 10;
  const double tile = CeilDiv(plan.teams * plan.words.value(), 32) * CeilDiv(tiling.rows, tiling.down) * item + warps * (is_backward ? 220 : 130) + staged;
  const int turns = CeilDiv(plan.tiles, plan.parts);
  const int blocks = CeilDiv(plan.grid().blocks, device.multiprocessors);
  const double busy = std::min(blocks, plan.resident) * warps;
  const double issue = turns * blocks * tile / (1750 * 3.6 * busy / (busy + 4));
  const double slice_bytes = tiling.slice * problem.element_bytes();
  const double elements = 1.0 * problem.images * problem.channels *
                          (problem.rows.length * problem.columns.length + problem.rows.outputs * problem.columns.outputs);
  const double memory = (1 + is_backward) * elements * problem.element_bytes() / (0.85 * device.bytes_per_microsecond) *
                        (plan.slices.value() > 1 ? 1 + 12 / slice_bytes : 1);
  const double latency = turns * CeilDiv(blocks, plan.resident) * (tiling.stages == 1 ? 1.0 : 0.5);
  return std::cbrt(std::pow(issue, 3) + std::pow(memory, 3)) + 0.3 * latency;
}

}  // namespace bn::cuda::depthwise
