// Estimates a plan's time. The constants are fitted to benchmarks/native/depthwise_sweep.cu.
#include <algorithm>
#include <cmath>

#include "cuda/depthwise/plan.h"

namespace bn::cuda::depthwise {
namespace {

// A multiprocessor's four schedulers each issue one instruction of a warp in a cycle.
constexpr int kSchedulers = 4;
constexpr double kInstructionsPerMicrosecond = kSchedulers * 1750;

struct Fit {
  // Instructions for each word that a strip reads, for each lane of its rows, and for activating.
  double read, lane, activation;
  // For each packet that is staged, and for changing it.
  double copy, change;
  // For each tile, and once.
  double tile, start;
  // With so many warps, computing and staging run at half their best rates.
  double computing_warps, staging_warps;
  double idle;         // How much of the time of a strip that a team lacks is lost anyway.
  double imbalance;    // How much of that of a warp that a scheduler lacks.
  double slowdown;     // Of the memory, below its nominal rate.
  double gap_bytes;    // What each piece of a row costs beyond its own bytes,
  double cut_sectors;  // and the share that is lost if pieces end inside sectors.
  // With one stage: microseconds for each tile, and the share of the overlap that is lost.
  double wait, exposure;
  double per_sum;  // Microseconds for each float that a block leaves in the workspace.
};

constexpr Fit kForward{4,    83,  36,   6.5, 24,   100,  620,  2.5,   19,
                       0.49, 0.4, 0.94, 10,  0.55, 0.24, 0.33, 6.6e-6};
constexpr Fit kBackward{1.2,  68,  130,  1.8, 57,   160,  270,  5.5,   12,
                        0.61, 0.3, 0.93, 22,  0.47, 0.15, 0.28, 4.7e-6};

double CostOf(const Activation& activation) { return activation.index ? activation.cost : 0; }

double StripInstructions(const Problem& problem, Pass pass, const Fit& fit) {
  const Axis& rows = problem.rows;
  const Axis& columns = problem.columns;
  const int height = StripHeight(pass, rows.size, rows.stride);
  double products = kStrip * height * problem.taps();
  double reads =
      ((height - 1) * rows.stride + rows.size) * ((kStrip - 1) * columns.stride + columns.size);
  if (pass == Pass::kBackward) {
    products *= 2.0 / (rows.stride * columns.stride);
    reads = rows.size * (kStrip - 1.0 + columns.size) / columns.stride;
  }
  const double activation = CostOf(pass == Pass::kForward ? problem.finish : problem.activation);
  const double lane = products + height * (fit.lane + fit.activation * activation);
  return 4 / problem.element_bytes() * lane + fit.read * reads;
}

// For one tile, of a block that shares its multiprocessor with `blocks - 1` others.
double TileInstructions(const Problem& problem, Pass pass, const Plan& plan, const Fit& fit,
                        int blocks) {
  const int computing = CeilDiv(plan.teams * plan.words.value(), kWarpThreads);
  const int busy = blocks * computing;
  const double share =
      1.0 * plan.strip_rows * plan.rows.phases.value() / plan.rows.tiles.value() / plan.tiling.down;
  const double strips = share + fit.idle * (CeilDiv(plan.tiling.rows, plan.tiling.down) - share);
  const double lacking = 1.0 * CeilDiv(busy, kSchedulers) * kSchedulers / busy - 1;
  const double compute = computing * strips * StripInstructions(problem, pass, fit) *
                         (1 + fit.computing_warps / busy) * (1 + fit.imbalance * lacking);

  const auto copies = [&](const Region& region) {
    const int threads = region.down * region.columns.value() * plan.packets.value();
    return region.rows ? CeilDiv(region.rows, region.down) * CeilDiv(threads, kWarpThreads) : 0;
  };
  const int warps = plan.threads / kWarpThreads;
  const double change = pass == Pass::kForward ? CostOf(problem.activation) : 1;
  const double stage = copies(plan.windows) * (fit.copy + fit.change * change) +
                       copies(plan.own) * fit.copy + warps * fit.tile;
  return compute + stage * (1 + fit.staging_warps / (blocks * warps));
}

double BytesMoved(const Problem& problem, Pass pass, const Plan& plan, const Fit& fit) {
  const bool is_backward = pass == Pass::kBackward;
  const double pixels =
      (1.0 + is_backward) * problem.rows.length * problem.columns.length +
      (1.0 + (is_backward && problem.needs_y())) * problem.rows.outputs * problem.columns.outputs;
  const int row_bytes = problem.channels * problem.element_bytes();
  const int slice_bytes = plan.tiling.slice * problem.element_bytes();
  const double loss =
      fit.gap_bytes / slice_bytes + fit.cut_sectors * ((row_bytes | slice_bytes) % 32 != 0);
  return problem.images * pixels * row_bytes * (plan.slices.value() > 1 ? 1 + loss : 1);
}

}  // namespace

double EstimatedMicroseconds(const Problem& problem, Pass pass, const DeviceLimits& device,
                             const Plan& plan) {
  const Fit& fit = pass == Pass::kForward ? kForward : kBackward;
  const int blocks = CeilDiv(plan.grid().blocks, device.multiprocessors);
  const int together = std::min(blocks, plan.resident);
  const double turns = CeilDiv(plan.tiles, plan.parts);
  const double instructions = turns * TileInstructions(problem, pass, plan, fit, together) +
                              plan.threads / kWarpThreads * fit.start;
  const double issue = blocks * instructions / kInstructionsPerMicrosecond;
  const double memory =
      fit.slowdown * BytesMoved(problem, pass, plan, fit) / device.bytes_per_microsecond;
  const double waiting = turns * CeilDiv(blocks, plan.resident) * fit.wait +
                         fit.exposure * std::min(issue, memory) / together;
  return std::cbrt(std::pow(issue, 3) + std::pow(memory, 3)) + (plan.tiling.stages == 1) * waiting +
         fit.per_sum * plan.parts * PartBytes(problem, pass) / 4;
}

}  // namespace bn::cuda::depthwise
