#include "cuda/plan.h"

#include <algorithm>
#include <numeric>

#include "cuda/cost.h"
#include "error.h"

namespace bn::cuda {
namespace {

constexpr int kWarpThreads = 32;
constexpr int kGateWordBytes = 4;
// Slices start on a whole byte of the gate.
constexpr int kSliceAlignment = 8;
// Slices and moves are counted in 32 bits, with room to run past the end.
constexpr int64_t kMostCounted = 1 << 30;

int64_t CeilDiv(int64_t n, int64_t d) { return (n + d - 1) / d; }

int Lanes(const Work& work) { return kPacketBytes / work.element_bytes; }

int GranuleOf(const Work& work, Access access) {
  return access == Access::kElements ? 1 : Lanes(work);
}

// Whether planes start off packet boundaries, and so are covered by packets that overhang them.
bool Overhangs(const Work& work, Access access) {
  return access == Access::kPartialPackets && !work.masked;
}

// How many consecutive `outer` indices make one run. More than one when a slice holds all channels
// and a row alone is no whole number of packets: 8 rows of 3 channels are 3 packets.
int64_t RowsPerRun(const Work& work, Access access) {
  if (access != Access::kPackets) return 1;
  return Lanes(work) / std::gcd(work.shape.channels * work.shape.inner, int64_t{Lanes(work)});
}

bool AccessFits(const Work& work, Access access, int slice_channels) {
  if (access == Access::kElements) return !work.gated;
  if (!work.aligned) return false;
  const Shape& shape = work.shape;
  const int lanes = Lanes(work);
  const bool whole_planes = shape.inner % lanes == 0;
  const bool whole_runs =
      shape.channels * shape.inner % lanes == 0 && slice_channels * shape.inner % lanes == 0;
  if (access == Access::kRows) return !work.masked && whole_runs && shape.inner == 1;
  if (access == Access::kPackets) {
    const bool folds =
        slice_channels == shape.channels && shape.outer % RowsPerRun(work, access) == 0;
    return !work.masked && (whole_runs || folds);
  }
  // A packet reads one byte of the mask for all its lanes, or an aligned byte for each.
  if (work.masked) return whole_runs && (shape.inner == 1 || whole_planes);
  // The last packet must not overhang the buffer.
  return slice_channels == 1 && !whole_planes && shape.inner > lanes &&
         shape.elements() % lanes == 0;
}

// The place `granules` into a slice. A negative count lies in front of it.
Offset OffsetOf(const Tiling& tiling, int64_t granules) {
  const int64_t rest = (granules % tiling.run_granules + tiling.run_granules) % tiling.run_granules;
  const int64_t runs = (granules - rest) / tiling.run_granules;
  const int64_t column = rest * tiling.granule;
  return {runs * tiling.run_stride + column, runs * tiling.run_mask_stride + column, rest};
}

std::optional<Tiling> MakeTiling(const Work& work, const Geometry& geometry) {
  const Shape& shape = work.shape;
  const int granule = GranuleOf(work, geometry.access);
  const int width = geometry.slice_channels;
  const int64_t rows_per_run = RowsPerRun(work, geometry.access);
  const int64_t run_elements = rows_per_run * width * shape.inner;
  const int64_t overhang = Overhangs(work, geometry.access) ? granule - 1 : 0;
  const int64_t run_granules = CeilDiv(run_elements + overhang, granule);
  // A lane keeps its channel only if every move covers whole runs, and the block's reduction
  // needs equally many threads for each channel.
  const int64_t period = width == 1 ? 1 : std::lcm(run_granules, int64_t{width});
  const int64_t slices_per_group = CeilDiv(shape.channels, width);
  if (period > geometry.threads || shape.groups * slices_per_group > kMostCounted) {
    return std::nullopt;
  }

  Tiling tiling{};
  tiling.access = geometry.access;
  tiling.granule = granule;
  tiling.channels = shape.channels;
  tiling.group_elements = shape.outer * shape.channels * shape.inner;
  tiling.group_mask_elements = shape.outer * shape.inner;
  tiling.slice_width = width * shape.inner;
  tiling.slices = static_cast<int>(shape.groups * slices_per_group);
  tiling.slices_per_group = Divisor(static_cast<int>(slices_per_group));

  tiling.run_granules = run_granules;
  tiling.short_run = Divisor(static_cast<int>(std::min(run_granules, kMostCounted)));
  tiling.run_elements = run_elements;
  tiling.run_stride = rows_per_run * shape.channels * shape.inner;
  tiling.run_mask_stride = shape.inner;
  tiling.gap = tiling.run_stride - run_granules * granule;

  tiling.slice_channels = Divisor(width);
  tiling.repeats = Divisor(width == 1 ? 1 : static_cast<int>(shape.inner));
  tiling.active_threads = static_cast<int>(geometry.threads / period * period);

  const int64_t slice_granules = shape.outer / rows_per_run * run_granules;
  const int64_t move_granules = int64_t{geometry.team_size} * tiling.active_threads;
  const int64_t moves = CeilDiv(slice_granules, move_granules);
  if (moves > kMostCounted) return std::nullopt;
  const int moves_per_step = Lanes(work) / granule;
  tiling.team_size = geometry.team_size;
  tiling.teams = Divisor(geometry.teams);
  tiling.rounds = static_cast<int>(CeilDiv(tiling.slices, geometry.teams));
  tiling.moves = static_cast<int>(moves);
  tiling.steps = static_cast<int>(CeilDiv(moves, moves_per_step));
  tiling.idle_in_last_move = static_cast<int>(moves * move_granules - slice_granules);

  tiling.move = OffsetOf(tiling, move_granules);
  tiling.first_move = OffsetOf(tiling, slice_granules - move_granules);
  tiling.end_of_last_step =
      OffsetOf(tiling, slice_granules - move_granules * tiling.steps * moves_per_step);
  return tiling;
}

std::optional<Staging> MakeStaging(const Work& work, const Geometry& geometry, int steps,
                                   int shared_bytes) {
  const bool forward = work.direction == Direction::kForward;
  const int step_bytes = geometry.threads * kPacketBytes;
  const int slot_bytes = forward ? step_bytes : 2 * step_bytes;
  const Resources resources = ResourcesOf(geometry.access);
  const int ring_slots = forward ? resources.moments_depth : resources.depth;
  const int stash_steps = forward ? resources.forward_stash : resources.backward_stash;
  const int scratch_bytes = resources.depth * step_bytes;
  const int gate_bytes =
      work.gated && !forward ? resources.depth * geometry.threads * kGateWordBytes : 0;
  // Swizzling permutes entries within blocks of 8.
  const int table_bytes = static_cast<int>(CeilDiv(geometry.slice_channels, 8)) * 8 * kPacketBytes;

  const int room = (shared_bytes - scratch_bytes - gate_bytes - table_bytes) / slot_bytes;
  if (room < std::min(steps, ring_slots)) return std::nullopt;
  const bool fused = work.phases == Phases::kBoth;
  const int slots = std::min(steps, fused ? room : ring_slots);

  Staging staging{};
  staging.slots = slots;
  // The steps in flight while half of the stash is filled need slots beside that half.
  const bool stash_fits = stash_steps > 0 && geometry.threads == resources.max_threads &&
                          slots >= std::max(stash_steps, stash_steps / 2 + ring_slots);
  staging.stashes = fused && steps > slots && stash_fits;
  const int kept_steps = slots + (staging.stashes ? stash_steps : 0);
  staging.pinned_steps = !fused ? 0 : steps <= kept_steps ? steps : kept_steps - ring_slots;
  staging.first_step_left_in_ring = fused ? steps - ring_slots : steps;
  staging.prefetch_steps = std::min(steps, resources.depth);
  staging.scratch = slots * slot_bytes;
  staging.gate_ring = staging.scratch + scratch_bytes;
  staging.channel_table = staging.gate_ring + gate_bytes;
  staging.bytes = staging.channel_table + table_bytes;
  return staging;
}

// The narrowest aligned slice times 1, 2, 3, 4, 6, 8, 12, ..., then the whole row. The multiples of
// three are for widths such as 96 and 144, and are left out where they do not divide.
std::vector<int> SliceWidths(const Work& work, Access access) {
  const Shape& shape = work.shape;
  const int64_t alignment = access == Access::kElements ? 1 : kSliceAlignment;
  const int narrowest = static_cast<int>(alignment / std::gcd(shape.inner, alignment));
  const int widest = ResourcesOf(access).max_threads;
  std::vector<int> widths;
  const auto add = [&](int64_t width) {
    if (width < shape.channels && width <= widest) widths.push_back(static_cast<int>(width));
  };
  if (narrowest > 1) add(1);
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
  const int64_t step_elements = int64_t{geometry.threads} * Lanes(work);
  const int64_t useful_blocks =
      CeilDiv(work.shape.outer * work.shape.inner * geometry.slice_channels, step_elements);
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

std::optional<Plan> MakePlan(const Work& work, const DeviceLimits& device,
                             const Geometry& geometry) {
  const std::optional<Tiling> tiling = MakeTiling(work, geometry);
  if (!tiling) return std::nullopt;
  const int blocks = geometry.teams * geometry.team_size;
  // Small blocks that queue for the device share a multiprocessor, each with its part of the
  // memory.
  constexpr int kSharedBytesPerBlock = 1024;
  const int neighbours = blocks > device.multiprocessors
                             ? ResourcesOf(geometry.access).max_threads / geometry.threads
                             : 1;
  const int shared_bytes =
      (device.shared_bytes + kSharedBytesPerBlock) / neighbours - kSharedBytesPerBlock;
  const std::optional<Staging> staging = MakeStaging(work, geometry, tiling->steps, shared_bytes);
  if (!staging) return std::nullopt;

  Plan plan{*tiling, *staging, blocks, geometry.threads, neighbours, false, 0};
  if (geometry.team_size > 1 && work.phases != Phases::kApply) {
    plan.cooperative = true;
    // Two sets, because a fast block posts the next round's while a slow one reads this round's.
    plan.workspace_bytes = int64_t{2} * blocks * geometry.slice_channels * kPacketBytes;
    if (!device.cooperative_launch || plan.workspace_bytes > work.workspace_bytes) {
      return std::nullopt;
    }
  }
  return plan;
}

std::vector<Geometry> CandidateGeometries(const Work& work, const DeviceLimits& device) {
  std::vector<Geometry> candidates;
  for (const Access access : kAccesses) {
    for (const int width : SliceWidths(work, access)) {
      if (!AccessFits(work, access, width)) continue;
      for (int threads = ResourcesOf(access).max_threads; threads >= 2 * kWarpThreads;
           threads /= 2) {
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
  if (work.gated && !work.aligned) {
    throw InvalidArgument("a call with a gate needs buffers that are aligned to 16 bytes");
  }
  throw Error("no launch geometry fits this problem on this device");
}

}  // namespace bn::cuda
