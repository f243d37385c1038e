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

// How many consecutive `outer` indices make one run. More than one when a slice holds all channels
// and a row alone is no whole number of granules: 8 rows of 3 channels are 3 packets.
int64_t RowsPerRun(const Shape& shape, int granule) {
  return granule / std::gcd(shape.channels * shape.inner, int64_t{granule});
}

bool GranulesFit(const Work& work, int granule, int slice_channels) {
  const Shape& shape = work.shape;
  if (granule == 1) return !work.gated;
  if (!work.aligned) return false;
  // A packet reads one byte of the mask for all its lanes, or an aligned byte for each.
  const bool mask_per_row = shape.inner == 1 && shape.channels % granule == 0;
  if (work.masked && !mask_per_row && shape.inner % granule != 0) return false;
  if (slice_channels == shape.channels) return shape.outer % RowsPerRun(shape, granule) == 0;
  return RowsPerRun(shape, granule) == 1 && slice_channels * shape.inner % granule == 0;
}

Access AccessOf(const Work& work, int granule) {
  if (granule == 1) return Access::kElements;
  if (work.masked) return Access::kMaskedPackets;
  const bool rows = work.shape.inner == 1 && work.shape.channels % granule == 0;
  return rows ? Access::kRows : Access::kPackets;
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
  const int granule = geometry.granule;
  const int width = geometry.slice_channels;
  const int64_t rows_per_run = RowsPerRun(shape, granule);
  const int64_t run_granules = rows_per_run * width * shape.inner / granule;
  // A lane keeps its channel only if every move covers whole runs, and the block's reduction
  // needs equally many threads for each channel.
  const int64_t period = width == 1 ? 1 : std::lcm(run_granules, int64_t{width});
  const int64_t slices_per_group = CeilDiv(shape.channels, width);
  if (period > geometry.threads || shape.groups * slices_per_group > kMostCounted) {
    return std::nullopt;
  }

  Tiling tiling{};
  tiling.access = AccessOf(work, granule);
  tiling.granule = granule;
  tiling.channels = shape.channels;
  tiling.group_elements = shape.outer * shape.channels * shape.inner;
  tiling.group_mask_elements = shape.outer * shape.inner;
  tiling.slice_width = width * shape.inner;
  tiling.slices = static_cast<int>(shape.groups * slices_per_group);
  tiling.slices_per_group = Divisor(static_cast<int>(slices_per_group));

  tiling.run_granules = run_granules;
  tiling.short_run = Divisor(static_cast<int>(std::min(run_granules, kMostCounted)));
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
  const int ring_slots = forward ? kMomentsDepth : kDepth;
  const int scratch_bytes = kDepth * step_bytes;
  const int gate_bytes = work.gated && !forward ? kDepth * geometry.threads * kGateWordBytes : 0;
  // Swizzling permutes entries within blocks of 8.
  const int table_bytes = static_cast<int>(CeilDiv(geometry.slice_channels, 8)) * 8 * kPacketBytes;

  const int room = (shared_bytes - scratch_bytes - gate_bytes - table_bytes) / slot_bytes;
  if (room < std::min(steps, ring_slots)) return std::nullopt;
  const bool fused = work.phases == Phases::kBoth;
  const int slots = std::min(steps, fused ? room : ring_slots);

  Staging staging{};
  staging.pinned_steps = !fused ? 0 : slots == steps ? steps : slots - ring_slots;
  staging.first_step_left_in_ring = fused ? steps - ring_slots : steps;
  staging.prefetch_steps = std::min(steps, ring_slots);
  staging.scratch = slots * slot_bytes;
  staging.gate_ring = staging.scratch + scratch_bytes;
  staging.channel_table = staging.gate_ring + gate_bytes;
  staging.bytes = staging.channel_table + table_bytes;
  return staging;
}

// The narrowest aligned slice times 1, 2, 3, 4, 6, 8, 12, ..., then the whole row. The multiples of
// three are for widths such as 96 and 144, and are left out where they do not divide.
std::vector<int> SliceWidths(const Work& work, int granule) {
  const Shape& shape = work.shape;
  const int64_t alignment = granule == 1 ? 1 : kSliceAlignment;
  const int narrowest = static_cast<int>(alignment / std::gcd(shape.inner, alignment));
  std::vector<int> widths;
  const auto add = [&](int64_t width) {
    if (width < shape.channels && width <= kMaxThreads) widths.push_back(static_cast<int>(width));
  };
  if (narrowest > 1) add(1);
  for (int width = narrowest; width <= kMaxThreads; width *= 2) {
    add(width);
    if (shape.channels % (3 * width) == 0) add(3 * width);
  }
  if (shape.channels <= kMaxThreads) widths.push_back(static_cast<int>(shape.channels));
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
  const int neighbours = blocks > device.multiprocessors ? kMaxThreads / geometry.threads : 1;
  const int shared_bytes =
      (device.shared_bytes + kSharedBytesPerBlock) / neighbours - kSharedBytesPerBlock;
  const std::optional<Staging> staging = MakeStaging(work, geometry, tiling->steps, shared_bytes);
  if (!staging) return std::nullopt;

  Plan plan{*tiling, *staging, blocks, geometry.threads, false, 0};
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
  for (const int granule : {Lanes(work), 1}) {
    for (const int width : SliceWidths(work, granule)) {
      if (!GranulesFit(work, granule, width)) continue;
      for (int threads = kMaxThreads; threads >= 2 * kWarpThreads; threads /= 2) {
        AddTeamings(work, device, {granule, width, threads, 0, 0}, candidates);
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
