#include "cuda/planner/choice.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <numeric>
#include <tuple>

#include "cuda/planner/cost.h"
#include "error.h"

namespace bn::cuda {
namespace {

// Slices start on a whole byte of the gate.
constexpr int kSliceAlignment = 8;

// The narrowest aligned slice of whole groups times 1, 2, 3, 4, 6, 8, 12, ..., then the whole row.
// The multiples of three are for widths such as 96 and 144, and are left out where they do not
// divide.
std::vector<int> SliceWidths(const Work& work, Access access) {
  const Shape& shape = work.shape;
  const int64_t alignment = access == Access::kElements ? 1 : kSliceAlignment;
  const int aligned = static_cast<int>(alignment / std::gcd(shape.inner, alignment));
  const int narrowest = std::lcm(aligned, work.merged_channels);
  const int widest = ResourcesOf(access, work.direction).max_threads;
  std::vector<int> widths;
  const auto add = [&](int64_t width) {
    if (width < shape.channels && width <= widest) widths.push_back(static_cast<int>(width));
  };
  if (narrowest > 1 && work.merged_channels == 1) add(1);
  for (int width = narrowest; width <= widest; width *= 2) {
    add(width);
    if (shape.channels % (3 * width) == 0) add(3 * width);
  }
  if (shape.channels <= widest) widths.push_back(static_cast<int>(shape.channels));
  return widths;
}

void AddTeamings(const Work& work, const DeviceLimits& device, Geometry geometry,
                 std::vector<Geometry>& candidates) {
  const int64_t slices = work.shape.groups * CeilDiv(work.shape.channels, geometry.slice_channels);
  const int blocks = device.multiprocessors;
  const int64_t block_lanes = int64_t{geometry.threads} * work.lanes();
  const int64_t useful_blocks =
      CeilDiv(work.shape.outer * work.shape.inner * geometry.slice_channels, block_lanes);
  for (int teams = static_cast<int>(std::min<int64_t>(slices, blocks)); teams > 0;) {
    const int64_t rounds = CeilDiv(slices, teams);
    geometry.teams = static_cast<int>(CeilDiv(slices, rounds));
    geometry.team_size =
        static_cast<int>(std::min<int64_t>(blocks / geometry.teams, useful_blocks));
    candidates.push_back(geometry);
    if (geometry.team_size == useful_blocks) break;
    teams = std::min(geometry.teams - 1, blocks / (geometry.team_size + 1));
  }
  // Blocks that work alone need no barrier, and any number of them may queue for the device.
  geometry.teams = static_cast<int>(std::min<int64_t>(slices, 1 << 20));
  geometry.team_size = 1;
  candidates.push_back(geometry);
}

}  // namespace

bool FitsInSlice(int64_t merged_channels) {
  // A block has a thread for each channel. With every ring, no more fit in 99 KB of shared memory.
  constexpr int kWidest = 128;
  return merged_channels <= kWidest && std::lcm(merged_channels, kSliceAlignment) <= kWidest;
}

std::vector<Geometry> CandidateGeometries(const Work& work, const DeviceLimits& device) {
  std::vector<Geometry> candidates;
  for (const Access access : kAccesses) {
    for (const int width : SliceWidths(work, access)) {
      if (!AccessFits(work, access, width)) continue;
      for (int threads = ResourcesOf(access, work.direction).max_threads;
           threads >= 2 * kWarpThreads; threads /= 2) {
        AddTeamings(work, device, {access, width, threads, 0, 0}, candidates);
      }
    }
  }
  return candidates;
}

Plan ChoosePlan(const Work& work, const DeviceLimits& device) {
  std::optional<Plan> best;
  double best_time = 0;
  for (const Geometry& geometry : CandidateGeometries(work, device)) {
    const std::optional<Plan> plan = MakePlan(work, device, geometry);
    if (!plan) continue;
    const double time = EstimateMicroseconds(work, device, *plan);
    if (best && time >= best_time) continue;
    best = plan;
    best_time = time;
  }
  if (best) return *best;
  if ((work.gated || work.branched || work.wide || work.activates_first) && !work.aligned) {
    throw InvalidArgument("this call needs buffers that are aligned to 16 bytes");
  }
  throw Error("no launch geometry fits this problem on this device");
}

Plan RememberedPlan(const Work& work, const DeviceLimits& device) {
  constexpr size_t kMostRemembered = 4096;
  const Shape& shape = work.shape;
  const auto key = std::make_tuple(
      shape.groups, shape.outer, shape.channels, shape.inner, work.element_bytes, work.direction,
      work.phases, work.activation_cost, work.other_tensors, work.rings, work.branched, work.wide,
      work.activates_first, work.merged_channels, work.masked, work.gated, work.aligned,
      work.workspace_bytes, device.multiprocessors, device.shared_bytes, device.l2_bytes,
      device.bytes_per_microsecond, device.cooperative_launch);
  static std::mutex mutex;
  static std::map<std::decay_t<decltype(key)>, Plan> plans;
  const std::lock_guard lock(mutex);
  if (const auto found = plans.find(key); found != plans.end()) return found->second;
  if (plans.size() == kMostRemembered) plans.clear();
  return plans.emplace(key, ChoosePlan(work, device)).first->second;
}

}  // namespace bn::cuda
