// The constants are fitted to the output of benchmarks/native/sweep.cu on Hopper. Times are in
// microseconds.
#include "cuda/cost.h"

#include <algorithm>
#include <cmath>

namespace bn::cuda {
namespace {

constexpr double kBusEfficiency = 0.94;
// A second read costs this share of the first while it hits the part of L2 that survives a phase.
constexpr double kL2ReadCost = 0.4;
constexpr double kSurvivingL2 = 0.24;
// Runs of these many bytes take twice the time: in themselves, where the teams of one round leave
// the rest of the row untouched, and with a gate.
constexpr double kNarrowRunBytes = 20;
constexpr double kLonelyRunBytes = 12;
constexpr double kGatedRunBytes = 14;

// One packet of one tensor takes a thread this long, plus some for each warp it competes with.
constexpr double kPacketLatency = 0.05;
constexpr double kPacketIssue = 0.0057;
constexpr double kAccessFactor[] = {1, 1.2, 2.4, 5};
constexpr double kFloat32Factor = 0.85;
constexpr double kSiluFactor = 1.6;

constexpr double kRound = 1.7;
constexpr double kRoundPerWarp[] = {0.02, 0.06, 0.06, 0.06};
constexpr double kRoundWithoutReductionFactor = 0.4;
constexpr double kBarrier = 1.7;
constexpr double kPostedFloatPair = 1e-4;

bool IsForward(const Work& work) { return work.direction == Direction::kForward; }
int StagedTensors(const Work& work) { return IsForward(work) ? 1 : 2; }

double BusTime(const Work& work, const DeviceLimits& device, const Plan& plan, double waves) {
  const Tiling& tiling = plan.tiling;
  const double tensor_bytes = 1.0 * work.shape.elements() * work.element_bytes;
  double bytes =
      tensor_bytes * (StagedTensors(work) + (work.phases != Phases::kReduce) + work.other_tensors);
  if (work.phases == Phases::kBoth) {
    const int steps = std::max(plan.staging.first_step_left_in_ring - plan.staging.pinned_steps, 0);
    const double spilled = StagedTensors(work) * tensor_bytes * steps / tiling.steps;
    bytes += std::max(kL2ReadCost * spilled, spilled - kSurvivingL2 * device.l2_bytes * waves);
  }
  double slowdown = 1;
  if (tiling.slices_per_group.value() > 1) {
    const double run_bytes = 1.0 * tiling.slice_width * work.element_bytes;
    const int together =
        std::min(tiling.teams.value(), device.multiprocessors * plan.blocks_per_multiprocessor);
    slowdown += kNarrowRunBytes * kNarrowRunBytes / (run_bytes * run_bytes);
    if (together < tiling.slices_per_group.value())
      slowdown += kLonelyRunBytes / (run_bytes * together);
    if (work.gated) slowdown += kGatedRunBytes / run_bytes;
  }
  return bytes * slowdown / (kBusEfficiency * device.bytes_per_microsecond);
}

// One round's walks, if memory always answered at once.
double WalkTime(const Work& work, const Tiling& tiling, double warps) {
  const bool reduces = work.phases != Phases::kApply;
  const bool applies = work.phases != Phases::kReduce;
  const double packets =
      std::ceil(1.0 * tiling.moves * tiling.granule * work.element_bytes / kPacketBytes);
  const int tensors = StagedTensors(work) * (reduces + applies) + applies + work.other_tensors;
  double factor = kAccessFactor[static_cast<int>(tiling.access)];
  if (work.element_bytes == 4) factor *= kFloat32Factor;
  if (work.activation == Activation::kSilu && (applies || !IsForward(work))) factor *= kSiluFactor;
  const double overlap = std::sqrt(ResourcesOf(tiling.access, work.direction).packets_per_step);
  return packets * tensors * factor * (kPacketLatency / overlap + kPacketIssue * warps);
}

// What a round costs however little it moves.
double RoundTime(const Work& work, const Plan& plan, double warps) {
  const Tiling& tiling = plan.tiling;
  const double in_block = kRound + kRoundPerWarp[static_cast<int>(tiling.access)] * warps;
  if (work.phases == Phases::kApply) return kRoundWithoutReductionFactor * in_block;
  if (!plan.cooperative) return in_block;
  const int posted = tiling.team_size * tiling.slice_channels.value() * (IsForward(work) ? 2 : 1);
  return in_block + kBarrier + kPostedFloatPair * posted;
}

}  // namespace

double EstimateMicroseconds(const Work& work, const DeviceLimits& device, const Plan& plan) {
  const double queued = std::ceil(1.0 * plan.blocks / device.multiprocessors);
  const double resident = std::min<double>(queued, plan.blocks_per_multiprocessor);
  const double waves = plan.tiling.rounds * queued / resident;
  const double warps = resident * plan.threads / kWarpThreads;
  const double bus = BusTime(work, device, plan, waves);
  const double walk = waves * WalkTime(work, plan.tiling, warps);
  // The two overlap, but not perfectly. Square roots are exact, so every host gets the same plan.
  const double streaming = std::sqrt(std::sqrt(bus * bus * bus * bus + walk * walk * walk * walk));
  return streaming + waves * RoundTime(work, plan, warps);
}

}  // namespace bn::cuda
