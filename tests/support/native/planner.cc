// Checks a plan by replaying its threads' walks. Python reaches this through ctypes.
#include <algorithm>
#include <string>
#include <vector>

#include "cuda/planner/choice.h"

namespace {

using namespace bn::cuda;

// The widest cursor, which is right for every access.
using AnyCursor = Cursor<Access::kElements>;

struct Fault {
  const char* what;
};

void Require(bool holds, const char* what) {
  if (!holds) throw Fault{what};
}

void CheckResources(const Work& work, const DeviceLimits& device, const Plan& plan) {
  const Staging& staging = plan.staging;
  Require(staging.bytes <= device.shared_bytes, "too much shared memory");
  Require(plan.workspace_bytes <= work.workspace_bytes, "too much workspace");
  Require(plan.threads <= ResourcesOf(plan.tiling.access, work.direction).max_threads,
          "too many threads");
  Require(!plan.cooperative || plan.blocks <= device.multiprocessors,
          "blocks are not all resident");
  Require(!plan.cooperative || device.cooperative_launch, "the device has no cooperative launch");
  const bool needs_barrier = plan.tiling.team_size > 1 && work.phases != Phases::kApply;
  Require(plan.tiling.slice_channels.value() % work.merged_channels == 0, "a group is cut");
  Require(plan.cooperative == needs_barrier, "a team without a barrier");
}

// Calls `visit(element)` for each lane of a thread's move, and checks what the lane takes it for.
template <typename Visit>
void VisitLanes(const Work& work, const Tiling& tiling, const Share& share, int thread,
                const AnyCursor& cursor, Visit visit) {
  const Shape& shape = work.shape;
  const bool partial = tiling.access == Access::kPartialPackets;
  const uint32_t lanes = partial ? cursor.LanesInRun(tiling, tiling.granule) : ~0u;
  const int64_t first = partial ? cursor.element() & -tiling.granule : cursor.element();
  if (lanes == 0) return;
  Require(first % tiling.granule == 0, "a misaligned packet");
  Require(first >= 0 && first + tiling.granule <= shape.elements(), "an access outside x");
  for (int lane = 0; lane < tiling.granule; ++lane) {
    if ((lanes >> lane & 1) == 0) continue;
    const int64_t element = first + lane;
    const int64_t row = element / shape.inner / shape.channels;
    const int64_t channel =
        row / shape.outer * shape.channels + element / shape.inner % shape.channels;
    Require(channel == share.first_channel + ChannelOf(tiling, thread, lane), "a wrong channel");
    const int64_t mask_element = cursor.mask_element() + (shape.inner > 1 ? lane : 0);
    Require(!work.masked || mask_element == row * shape.inner + element % shape.inner,
            "a wrong mask byte");
    visit(element);
  }
}

// Walks out and back, as the two phases do.
template <typename Visit>
void Replay(const Work& work, const Tiling& tiling, int round, int block, int thread, Visit visit) {
  const Share share = ShareOf(tiling, round, block, thread);
  const int packets = tiling.steps * ResourcesOf(tiling.access, work.direction).packets_per_step;
  const int moves = packets * (work.lanes() / tiling.granule);
  AnyCursor cursor(tiling, share, tiling.first_move);
  for (int move = 0; move < moves; ++move, cursor.ToNextMove(tiling)) {
    if (move < share.moves) VisitLanes(work, tiling, share, thread, cursor, visit);
  }
  cursor = AnyCursor(tiling, share, tiling.end_of_last_step);
  for (int move = moves - 1; move >= 0; --move, cursor.ToPreviousMove(tiling)) {
    if (move < share.moves) VisitLanes(work, tiling, share, thread, cursor, visit);
  }
}

void CheckCoverage(const Work& work, const Plan& plan) {
  std::vector<int> visits(work.shape.elements());
  for (int round = 0; round < plan.tiling.rounds; ++round) {
    for (int index = 0; index < plan.blocks * plan.threads; ++index) {
      Replay(work, plan.tiling, round, index / plan.threads, index % plan.threads,
             [&](int64_t element) { ++visits[element]; });
    }
  }
  const auto once_each_way = [](int count) { return count == 2; };
  Require(std::all_of(visits.begin(), visits.end(), once_each_way),
          "an element missed or repeated");
}

// For tensors too large to tally: the team's first and last threads, in the first and last rounds.
void CheckEnds(const Work& work, const Plan& plan) {
  const Tiling& tiling = plan.tiling;
  for (const int round : {0, tiling.rounds - 1}) {
    Replay(work, tiling, round, 0, 0, [](int64_t) {});
    Replay(work, tiling, round, plan.blocks - 1, tiling.active_threads - 1, [](int64_t) {});
  }
}

}  // namespace

// Checks the chosen plan, and the candidate that `pick` selects. Returns null if both are sound.
extern "C" const char* FindFault(const int64_t* shape, int element_bytes, int direction, int phases,
                                 bool masked, bool gated, bool aligned, int64_t workspace_bytes,
                                 int multiprocessors, int shared_bytes, bool cooperative,
                                 int merged_channels, int pick) {
  constexpr int64_t kMostTallied = 1 << 20;
  Work work{{shape[0], shape[1], shape[2], shape[3]},
            element_bytes,
            Direction(direction),
            Phases(phases),
            1,
            gated,
            gated,
            masked,
            gated,
            aligned,
            workspace_bytes};
  work.merged_channels = merged_channels;
  if (merged_channels > 1 && gated && !masked) {  // The most shared memory that a call can need.
    work.branched = work.wide = true;
    work.rings = work.direction == Direction::kForward ? 2 : 3;
  }
  const DeviceLimits device{0, multiprocessors, shared_bytes, 40 << 20, 2e6, cooperative};
  const bool small = work.shape.elements() <= kMostTallied;
  try {
    std::vector<Plan> plans{ChoosePlan(work, device)};
    const std::vector<Geometry> candidates = CandidateGeometries(work, device);
    const auto other = MakePlan(work, device, candidates[pick % candidates.size()]);
    if (other && small) plans.push_back(*other);
    for (const Plan& plan : plans) {
      CheckResources(work, device, plan);
      small ? CheckCoverage(work, plan) : CheckEnds(work, plan);
    }
  } catch (const Fault& fault) {
    return fault.what;
  } catch (const std::exception& error) {
    static std::string message;
    return (message = error.what()).c_str();
  }
  return nullptr;
}
