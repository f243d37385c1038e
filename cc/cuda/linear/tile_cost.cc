// A model of a plan's running time, good for ranking the plans of one problem.
//
// The constants are fitted to what benchmarks/native/linear_sweep.cu measures on an H100.
#include <algorithm>
#include <cmath>

#include "cuda/linear/tiles.h"

namespace bn::cuda::linear {
namespace {

constexpr double kClocksPerMicrosecond = 1750;
constexpr int kSchedulers = 4;

// The issue slots that a warp with bands takes for one tile.
double SlotsOfBands(const Work& work, const Plan& plan) {
  const double steps = plan.depth * work.element_bytes / kStepBytes;
  double band = 78.0 * work.tensors + 148 * (work.activation_cost - 1);
  if (work.pass == Pass::kSums) {
    band += 88 + 42 * steps * work.repeats_product +
            53.0 * plan.direct_parts * plan.direct_inputs / kStripColumns;
  } else {
    band += 46 * steps;
  }
  return 130 + plan.bands * band + 13.0 * CeilDiv(plan.tile_rows, plan.input_rows);
}

// The longest of some times that overlap, but not perfectly.
double Overlapped(double a, double b, double c = 0) {
  return std::cbrt(a * a * a + b * b * b + c * c * c);
}

double ClocksPerTile(const Work& work, const Plan& plan, int waves) {
  const double bands = SlotsOfBands(work, plan);
  const double strips = 3.7 * work.element_bytes * plan.tile_rows / kBandRows * plan.strips;
  const double slots = bands * CeilDiv(waves * plan.band_warps, kSchedulers) +
                       strips * waves * (plan.warps - plan.band_warps) / kSchedulers;
  // The warps of one block all want the same unit at the same time.
  const double issuing = slots * (1 + 0.18 / waves);
  const double slowest_warp = std::max(2.2 * bands, 7.4 * strips);
  return Overlapped(issuing, slowest_warp, 1370 / std::max<double>(plan.ahead, 0.4));
}

}  // namespace

double EstimateMicroseconds(const Work& work, const DeviceLimits& device, const Plan& plan) {
  const int waves = CeilDiv(plan.slices * plan.row_blocks, device.multiprocessors);
  // Slices after the first find x in L2.
  const double inputs = work.inputs * (1 + work.direct + 0.26 * (plan.slices - 1));
  const double bytes =
      work.rows * (work.element_bytes * inputs + kLaneBytes * work.tensors * work.columns);
  const double walk = Overlapped(bytes / (0.83 * device.bytes_per_microsecond),
                                 CeilDiv(plan.tiles, plan.row_blocks) *
                                     ClocksPerTile(work, plan, waves) / kClocksPerMicrosecond);
  const double start_clocks =
      (plan.bytes - plan.weights) / 23.0 + plan.ahead * plan.stage_bytes / 50.0;
  const int64_t part = work.pass == Pass::kSums ? Products{work.inputs, work.columns}.size() : 0;
  const double merge = 5.5 * plan.row_blocks * part / device.bytes_per_microsecond;
  return waves * start_clocks / kClocksPerMicrosecond + walk + merge;
}

}  // namespace bn::cuda::linear
