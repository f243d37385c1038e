#include "cuda/planner/plan.h"

#include <algorithm>
#include <numeric>

namespace bn::cuda {
namespace {

// Slices and moves are counted in 32 bits, with room to run past the end.
constexpr int64_t kMostCounted = 1 << 30;

int GranuleOf(const Work& work, Access access) {
  return access == Access::kElements ? 1 : work.lanes();
}

// Whether planes start off packet boundaries, and so are covered by packets that overhang them.
bool Overhangs(const Work& work, Access access) {
  return access == Access::kPartialPackets && !work.masked;
}

// How many consecutive `outer` indices make one run. More than one when a slice holds all channels
// and a row alone is no whole number of packets: 8 rows of 3 channels are 3 packets.
int64_t RowsPerRun(const Work& work, Access access) {
  if (access == Access::kPartialPackets || access == Access::kElements) return 1;
  return work.lanes() / std::gcd(work.shape.channels * work.shape.inner, int64_t{work.lanes()});
}

// The place `granules` into a slice. A negative count lies in front of it.
Offset OffsetOf(const Tiling& tiling, int64_t granules) {
  const int64_t rest = (granules % tiling.run_granules + tiling.run_granules) % tiling.run_granules;
  const int64_t runs = (granules - rest) / tiling.run_granules;
  const int64_t column = rest * tiling.granule;
  return {runs * tiling.run_stride + column, runs * tiling.run_mask_stride + column, rest};
}

// The number of active threads is a multiple of this. A lane keeps its channel only if every move
// covers whole runs.
int64_t ThreadPeriod(const Geometry& geometry, int64_t run_granules) {
  if (geometry.slice_channels == 1) return 1;
  // The reduction of planes needs equally many threads for each channel.
  if (!IsRows(geometry.access)) return std::lcm(run_granules, int64_t{geometry.slice_channels});
  // Blocks stream faster if they share no cache line, which is worth a few idle threads.
  const int64_t aligned = std::lcm(run_granules, int64_t{kLineBytes / kPacketBytes});
  return geometry.threads % aligned <= geometry.threads / 6 ? aligned : run_granules;
}

std::optional<Tiling> MakeTiling(const Work& work, const Geometry& geometry) {
  const Shape& shape = work.shape;
  const int granule = GranuleOf(work, geometry.access);
  const int width = geometry.slice_channels;
  const int64_t rows_per_run = RowsPerRun(work, geometry.access);
  const int64_t run_elements = rows_per_run * width * shape.inner;
  const int64_t overhang = Overhangs(work, geometry.access) ? granule - 1 : 0;
  const int64_t run_granules = CeilDiv(run_elements + overhang, granule);
  const int64_t period = ThreadPeriod(geometry, run_granules);
  const int64_t slices_per_group = CeilDiv(shape.channels, width);
  if (std::max<int64_t>(period, width) > geometry.threads ||
      shape.groups * slices_per_group > kMostCounted) {
    return std::nullopt;
  }

  if (granule > 1 && run_granules > kMostCounted) return std::nullopt;

  Tiling tiling{};
  tiling.access = geometry.access;
  tiling.granule = granule;
  tiling.channels = shape.channels;
  tiling.group_elements = shape.outer * shape.channels * shape.inner;
  tiling.group_mask_elements = shape.outer * shape.inner;
  tiling.gate_bytes = shape.elements() / 8;
  tiling.mask_bytes = shape.elements() / shape.channels;
  tiling.slice_width = width * shape.inner;
  tiling.slices = static_cast<int>(shape.groups * slices_per_group);
  tiling.slices_per_group = Divisor(static_cast<int>(slices_per_group));

  tiling.run_granules = run_granules;
  tiling.short_run = Divisor(static_cast<int>(std::min(run_granules, kMostCounted)));
  tiling.last_granule_elements = static_cast<int>(run_elements - (run_granules - 1) * granule);
  tiling.run_stride = rows_per_run * shape.channels * shape.inner;
  tiling.run_mask_stride = shape.inner;
  tiling.gap = tiling.run_stride - run_granules * granule;

  tiling.slice_channels = Divisor(width);
  tiling.repeats = Divisor(width == 1 ? 1 : static_cast<int>(shape.inner));
  tiling.active_threads = static_cast<int>(geometry.threads / period * period);
  if (geometry.access == Access::kMaskedRows)
    tiling.masked_rows = Divisor(static_cast<int>(tiling.active_threads / run_granules));

  const int64_t slice_granules = shape.outer / rows_per_run * run_granules;
  const int64_t move_granules = int64_t{geometry.team_size} * tiling.active_threads;
  const int64_t moves = CeilDiv(slice_granules, move_granules);
  if (moves > kMostCounted) return std::nullopt;
  const int moves_per_step =
      ResourcesOf(geometry.access, work.direction).packets_per_step * work.lanes() / granule;
  tiling.team_size = geometry.team_size;
  tiling.teams = Divisor(geometry.teams);
  tiling.rounds = CeilDiv(tiling.slices, geometry.teams);
  tiling.moves = static_cast<int>(moves);
  tiling.steps = static_cast<int>(CeilDiv(moves, moves_per_step));
  tiling.full_steps = static_cast<int>(slice_granules / move_granules / moves_per_step);
  tiling.idle_in_last_move = static_cast<int>(moves * move_granules - slice_granules);

  // A block merges all channels for itself if it has the threads, which saves a trip to L2.
  const int64_t threads_per_channel = CeilDiv(geometry.team_size, kMessagesPerThread);
  const bool relays = threads_per_channel * width > geometry.threads;
  const int merged = relays ? CeilDiv(width, geometry.team_size) : width;
  if (threads_per_channel * merged > geometry.threads) return std::nullopt;
  tiling.merged_channels = Divisor(merged);

  tiling.move = OffsetOf(tiling, move_granules);
  tiling.first_move = OffsetOf(tiling, slice_granules - move_granules);
  tiling.end_of_last_step =
      OffsetOf(tiling, slice_granules - move_granules * tiling.steps * moves_per_step);
  return tiling;
}

// A slice's part of a row of the gate is less than a cache line. Holding the lines in L2 until the
// last round saves reading and writing them in every round, provided that it releases them all.
bool HoldsGate(const Work& work, const Tiling& tiling) {
  return work.gated && tiling.rounds > 1 && work.shape.groups == 1 && work.shape.inner == 1 &&
         8 * kLineBytes % work.shape.channels == 0;
}

int64_t MaskBytes(const Work& work, const Geometry& geometry, const Tiling& tiling) {
  if (!work.masked || tiling.granule == 1) return 0;
  const Resources resources = ResourcesOf(geometry.access, work.direction);
  if (geometry.access != Access::kMaskedRows)
    return resources.first_depth * resources.packets_per_step * geometry.threads * sizeof(MaskWord);
  const int64_t rows =
      int64_t{tiling.steps} * resources.packets_per_step * tiling.masked_rows.value();
  // Idle threads read past the last row.
  return CeilDiv(rows + geometry.threads, kPacketBytes) * kPacketBytes;
}

std::optional<Staging> MakeStaging(const Work& work, const Geometry& geometry, const Tiling& tiling,
                                   int shared_bytes) {
  const bool forward = work.direction == Direction::kForward;
  const Resources resources = ResourcesOf(geometry.access, work.direction);
  const int step_packets = geometry.threads * resources.packets_per_step;
  const int slot_bytes = (forward ? 1 : 2) * step_packets * kPacketBytes;
  const int ring_slots = resources.first_depth;
  const int ring_bytes = resources.second_depth * step_packets * kPacketBytes;
  const int scratch_bytes =
      std::max(geometry.threads * resources.trade_packets * kPacketBytes, work.rings * ring_bytes);
  const int branch_bytes = work.branched ? ring_slots * step_packets * sizeof(BranchWord) : 0;
  const int gate_bytes = work.gated && !forward ? ring_slots * step_packets * sizeof(GateWord) : 0;
  const int64_t mask_bytes = MaskBytes(work, geometry, tiling);
  if (mask_bytes > shared_bytes) return std::nullopt;
  // Swizzling permutes entries within blocks of 8.
  const int table_bytes = CeilDiv(geometry.slice_channels, 8) * 8 * kPacketBytes;

  const int steps = tiling.steps;
  const int room =
      (shared_bytes - scratch_bytes - gate_bytes - branch_bytes - mask_bytes - table_bytes) /
      slot_bytes;
  if (room < std::min(steps, ring_slots)) return std::nullopt;
  const bool fused = work.phases == Phases::kBoth;

  Staging staging{};
  staging.slots = std::min(steps, fused ? room : ring_slots);
  // No step may be fetched into a slot before that slot has been stashed.
  const int stash = resources.stash_steps;
  const bool stash_fits = stash > 0 && staging.slots >= std::max(stash, 2 * ring_slots);
  staging.stashes = fused && steps > staging.slots && stash_fits;
  const int kept_steps = staging.slots + (staging.stashes ? stash : 0);
  staging.pinned_steps = !fused ? 0 : steps <= kept_steps ? steps : kept_steps - ring_slots;
  staging.first_step_left_in_ring = fused ? steps - ring_slots : steps;
  staging.prefetch_steps = std::min(steps, 2);
  staging.holds_gate = HoldsGate(work, tiling);
  staging.scratch = staging.slots * slot_bytes;
  staging.gate_ring = staging.scratch + scratch_bytes;
  staging.ring_bytes = ring_bytes;
  staging.branch_ring = staging.gate_ring + gate_bytes;
  staging.mask = staging.branch_ring + branch_bytes;
  staging.channel_table = staging.mask + mask_bytes;
  staging.bytes = staging.channel_table + table_bytes;
  return staging;
}

}  // namespace

bool AccessFits(const Work& work, Access access, int slice_channels) {
  if (work.activates_first && access != Access::kRows) return false;
  if (access == Access::kElements) return !work.gated && !work.branched && !work.wide;
  if (!work.aligned) return false;
  const Shape& shape = work.shape;
  const int lanes = work.lanes();
  const bool whole_planes = shape.inner % lanes == 0;
  const bool whole_runs =
      shape.channels * shape.inner % lanes == 0 && slice_channels * shape.inner % lanes == 0;
  // A packet has one factor for all its lanes.
  if (work.branched && !(whole_runs && shape.inner == 1)) return false;
  if (access == Access::kMaskedRows) return work.masked && whole_runs && shape.inner == 1;
  if (access != Access::kPartialPackets) {
    const bool folds =
        slice_channels == shape.channels && shape.outer % RowsPerRun(work, access) == 0;
    return !work.masked && (whole_runs || folds) &&
           (access == Access::kPackets || shape.inner == 1);
  }
  if (work.wide) return false;
  // A packet reads one byte of the mask for all its lanes, or an aligned byte for each.
  if (work.masked) return whole_runs && (shape.inner == 1 || whole_planes);
  // The last packet must not overhang the buffer.
  return slice_channels == 1 && !whole_planes && shape.inner > lanes &&
         shape.elements() % lanes == 0;
}

std::optional<Plan> MakePlan(const Work& work, const DeviceLimits& device,
                             const Geometry& geometry) {
  const std::optional<Tiling> tiling = MakeTiling(work, geometry);
  if (!tiling) return std::nullopt;
  const int blocks = geometry.teams * geometry.team_size;
  // Small blocks that queue for the device split a multiprocessor's memory between them.
  const int neighbours =
      blocks > device.multiprocessors
          ? ResourcesOf(geometry.access, work.direction).max_threads / geometry.threads
          : 1;
  const int shared_bytes =
      (device.shared_bytes + device.kReservedBytes) / neighbours - device.kReservedBytes;
  const std::optional<Staging> staging = MakeStaging(work, geometry, *tiling, shared_bytes);
  if (!staging) return std::nullopt;

  Plan plan{*tiling, *staging, blocks, geometry.threads, neighbours, false, 0};
  if (geometry.team_size > 1 && work.phases != Phases::kApply) {
    plan.cooperative = true;
    plan.workspace_bytes = int64_t{geometry.teams} * tiling->boxes_per_channel() *
                           geometry.slice_channels * kPacketBytes;
    if (!device.cooperative_launch || plan.workspace_bytes > work.workspace_bytes) {
      return std::nullopt;
    }
  }
  return plan;
}

}  // namespace bn::cuda
