// The constants are fitted to the output of benchmarks/native/sweep.cu on Hopper. Times are in
// microseconds, and pairs are for forward and backward.
#include "cuda/planner/cost.h"

#include <algorithm>
#include <cmath>

namespace bn::cuda {
namespace {

constexpr double kBusEfficiency = 0.89;
// A second read costs this share of the first while it hits the part of L2 that survives a phase.
constexpr double kL2ReadCost = 0.63;
constexpr double kSurvivingL2 = 0.23;
// Runs of these many bytes take twice the time: in themselves, once teams have drifted apart, where
// the teams of one round leave the rest of the row untouched, with a gate, and where they start
// within a burst of memory or a sector of L2.
constexpr double kNarrowRunBytes = 12;
constexpr double kDriftingRunBytes = 4.8;
constexpr double kLonelyRunBytes = 27;
constexpr double kGatedRunBytes[] = {5.6, 1.6};
constexpr double kStraddlingRunBytes = 7.8;
constexpr double kSplitSectorRunBytes = 19;
constexpr int64_t kBurstBytes = 64;
constexpr int64_t kSectorBytes = 32;
// After this many times the size of L2, teams have drifted too far apart to share a burst.
constexpr double kDriftInL2Sizes = 5.8;

// One packet of one tensor takes a thread this long, plus some for each warp it competes with.
constexpr double kPacketLatency = 0.053;
constexpr double kPacketIssue = 0.0049;
constexpr double kAccessFactor[] = {1, 1.2, 1.2, 1.9, 5.8};
constexpr double kFloat32Factor = 0.71;
// What the two overhanging packets of a plane cost, as a length.
constexpr double kOverhangBytes = 56;

constexpr double kRound = 1.5;
constexpr double kRoundPerWarp[] = {0.087, 0.061};
constexpr double kRoundWithoutReductionFactor = 0.16;
constexpr double kTeamMerge = 1.3;
constexpr double kRelay = 1.3;
// Times the square root of the number of messages that a block receives.
constexpr double kMessages = 0.011;

double Square(double value) { return value * value; }
bool IsForward(const Work& work) { return work.direction == Direction::kForward; }
int StagedTensors(const Work& work) { return IsForward(work) ? 1 : 2; }

// How much longer the bus takes over slices than over whole rows.
double SliceSlowdown(const Work& work, const DeviceLimits& device, const Plan& plan, double bytes) {
  const Tiling& tiling = plan.tiling;
  if (tiling.slices_per_group.value() == 1) return 1;
  const int64_t run_bytes = tiling.slice_width * work.element_bytes;
  const int together =
      std::min(tiling.teams.value(), device.multiprocessors * plan.blocks_per_multiprocessor);
  const double drift = std::min(1.0, bytes / (kDriftInL2Sizes * device.l2_bytes));
  double slowdown = 1 + Square(kNarrowRunBytes / run_bytes) + drift * kDriftingRunBytes / run_bytes;
  if (together < tiling.slices_per_group.value())
    slowdown += Square(kLonelyRunBytes / run_bytes / together);
  if (work.gated) slowdown += kGatedRunBytes[static_cast<int>(work.direction)] / run_bytes;
  const int64_t boundaries = run_bytes | tiling.run_stride * work.element_bytes;
  if (boundaries % kBurstBytes != 0) slowdown += drift * kStraddlingRunBytes / run_bytes;
  if (boundaries % kSectorBytes != 0) slowdown += kSplitSectorRunBytes / run_bytes;
  return slowdown;
}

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
  return bytes * SliceSlowdown(work, device, plan, bytes) /
         (kBusEfficiency * device.bytes_per_microsecond);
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
  if (applies || !IsForward(work)) factor *= work.activation_cost;
  if (tiling.access == Access::kPartialPackets && tiling.slice_channels.value() == 1)
    factor *= 1 + kOverhangBytes / (tiling.slice_width * work.element_bytes);
  const double overlap = std::sqrt(ResourcesOf(tiling.access, work.direction).packets_per_step);
  return packets * tensors * factor * (kPacketLatency / overlap + kPacketIssue * warps);
}

// What a round costs however little it moves.
double RoundTime(const Work& work, const Plan& plan, double warps) {
  const Tiling& tiling = plan.tiling;
  const double in_block = kRound + kRoundPerWarp[static_cast<int>(work.direction)] * warps;
  if (work.phases == Phases::kApply) return kRoundWithoutReductionFactor * in_block;
  // An input bias's gradient takes a reduction of its own.
  const int reductions =
      1 + (work.activates_first && !IsForward(work) && work.phases == Phases::kBoth);
  if (!plan.cooperative) return reductions * in_block;
  const int messages = tiling.team_size * tiling.merged_channels.value();
  return reductions *
         (in_block + kTeamMerge + kRelay * tiling.relays() + kMessages * std::sqrt(messages));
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
