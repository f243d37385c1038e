#include "cuda/depthwise/plan.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "error.h"

namespace bn::cuda::depthwise {
namespace {

constexpr int kWidestSliceBytes = 256;
constexpr int kMostRows = 32;
constexpr int kMostTurns = 8;  // The strips of a tile that one team computes.
constexpr int kMostResident = 16;

// Those of one phase. Backward's start where a window does, which may be in the padding.
int Results(const Axis& axis, Pass pass) {
  const int all = pass == Pass::kForward ? axis.outputs : axis.length + axis.padding % axis.stride;
  return CeilDiv(all, axis.dilation);
}

int Staged(const Axis& axis, Pass pass, int extent) {
  if (pass == Pass::kForward) return (extent - 1) * axis.stride + axis.size;
  return extent / axis.stride + (axis.size - 1) / axis.stride;
}

int StripHeight(const Problem& problem, Pass pass) {
  return depthwise::StripHeight(pass, problem.rows.size, problem.rows.stride);
}

Cut CutOf(const Axis& axis, Pass pass, int extent) {
  return {Divisor(axis.dilation * CeilDiv(Results(axis, pass), extent)), Divisor(axis.dilation),
          extent};
}

// Neighbouring teams read rows that are `step` apart. Their words should fall in successive banks.
Region RegionOf(const Problem& problem, const Plan& plan, int rows, int columns, int step) {
  constexpr int kBankPackets = kLineBytes / kPacketBytes;
  const int packets = plan.packets.value();
  const int chunk = ChunkBytes(problem.columns.stride);
  const int chunk_bytes = (columns | 1) * chunk;
  int pitch = CeilDiv(packets * kPacketBytes, chunk) * chunk_bytes / kPacketBytes;
  for (int more = 0; more < kBankPackets; ++more) {
    if ((step * (pitch + more) - pitch) % kBankPackets != 0) continue;
    pitch += more;
    break;
  }
  return {rows,        Divisor(columns),     plan.threads / packets / columns,
          chunk_bytes, pitch * kPacketBytes, RoundUp(rows * pitch * kPacketBytes, kLineBytes)};
}

void LayOutSharedMemory(const Problem& problem, Pass pass, Plan& plan) {
  const bool is_backward = pass == Pass::kBackward;
  const int slice = plan.tiling.slice;
  const int lanes = kPacketBytes / problem.element_bytes();
  int end = 0;
  const auto take = [&](int bytes) { return std::exchange(end, end + RoundUp(bytes, kLineBytes)); };
  take((problem.taps() | 1) * slice * 4);
  plan.affines = take(problem.normalises * slice * kPacketBytes);
  plan.corrections = take((is_backward && problem.measures) * slice * kPacketBytes);
  plan.shift_sums = take((is_backward && problem.finishes) * plan.threads * lanes * 4);
  plan.y = take((is_backward && problem.needs_y()) * plan.windows.bytes);
  plan.stage_bytes = plan.windows.bytes + plan.own.bytes;
  plan.first_stage = take(plan.tiling.stages * plan.stage_bytes);
  // In the end the teams' sums take the place of the tiles.
  const int sum_bytes = is_backward ? 4 * kSumsAtOnce : problem.measures * kPacketBytes;
  plan.shared_bytes = std::max(end, plan.y + plan.teams * slice * sum_bytes);
}

std::optional<Plan> PlanOf(const Problem& problem, Pass pass, const DeviceLimits& device,
                           const Tiling& tiling, int most_parts) {
  const int height = StripHeight(problem, pass);
  Plan plan{};
  plan.tiling = tiling;
  plan.slices = Divisor(CeilDiv(problem.channels, tiling.slice));
  plan.packets = Divisor(tiling.slice * problem.element_bytes() / kPacketBytes);
  plan.words = Divisor(4 * plan.packets.value());
  plan.down = Divisor(tiling.down);
  plan.teams = tiling.down * tiling.strips;
  plan.strip_rows = CeilDiv(Results(problem.rows, pass), height);
  plan.rows = CutOf(problem.rows, pass, tiling.rows * height);
  plan.columns = CutOf(problem.columns, pass, tiling.strips * kStrip);
  const int64_t tiles =
      int64_t{problem.images} * plan.rows.tiles.value() * plan.columns.tiles.value();
  plan.tiles = static_cast<int>(tiles);
  const int columns = Staged(problem.columns, pass, plan.columns.extent);
  const int copiers = std::max(columns, plan.columns.extent) * plan.packets.value();
  plan.threads = RoundUp(std::max(plan.teams * plan.words.value(), copiers), kWarpThreads);
  if (plan.threads > kMostThreads) return std::nullopt;
  plan.windows = RegionOf(problem, plan, Staged(problem.rows, pass, plan.rows.extent), columns,
                          pass == Pass::kForward ? height * problem.rows.stride : 1);
  if (pass == Pass::kBackward) {
    plan.own = RegionOf(problem, plan, plan.rows.extent, plan.columns.extent, height);
  }
  LayOutSharedMemory(problem, pass, plan);
  if (plan.shared_bytes > device.shared_bytes || tiles > kMostPixels) return std::nullopt;

  const int taps = problem.rows.size == 1 ? kLongestLine : problem.taps();
  plan.resident =
      std::min({kMostResident, BlocksPerMultiprocessor(pass, taps) * kMostThreads / plan.threads,
                device.BlocksWithShared(plan.shared_bytes)});
  const int places = plan.resident * device.multiprocessors / plan.slices.value();
  plan.parts = CeilDiv(plan.tiles, CeilDiv(plan.tiles, std::clamp(places, 1, most_parts)));
  return plan;
}

// The sizes up to `most` that cut `whole` into nearly equal pieces.
std::vector<int> EvenPieces(int whole, int most) {
  std::vector<int> sizes;
  for (int size = 1; size <= std::min(whole, most); ++size) {
    if (size == CeilDiv(whole, CeilDiv(whole, size))) sizes.push_back(size);
  }
  return sizes;
}

std::vector<int> Slices(const Problem& problem) {
  std::vector<int> slices;
  const int most = std::min(problem.channels, kWidestSliceBytes / problem.element_bytes());
  for (int slice = 8; slice <= most; slice += 8) {
    const bool is_even = slice - 8 < CeilDiv(problem.channels, CeilDiv(problem.channels, slice));
    if (is_even || slice * problem.element_bytes() % 64 == 0) slices.push_back(slice);
  }
  return slices;
}

}  // namespace

int64_t PartBytes(const Problem& problem, Pass pass) {
  const int floats = pass == Pass::kForward ? 4 * problem.measures : problem.taps() + kOtherSums;
  return int64_t{4} * floats * problem.channels;
}

std::vector<Plan> Candidates(const Problem& problem, Pass pass, const DeviceLimits& device,
                             int64_t workspace_bytes) {
  const int64_t part_bytes = PartBytes(problem, pass);
  if (workspace_bytes < part_bytes) {
    throw InvalidArgument("the workspace must hold " + std::to_string(part_bytes) + " bytes");
  }
  const int most_parts = static_cast<int>(
      std::min(kMostPixels, part_bytes ? workspace_bytes / part_bytes : kMostPixels));
  const int all_rows = CeilDiv(Results(problem.rows, pass), StripHeight(problem, pass));
  const int all_strips = CeilDiv(Results(problem.columns, pass), kStrip);
  std::vector<Plan> plans;
  for (const int slice : Slices(problem)) {
    const int words = slice * problem.element_bytes() / 4;
    for (const int strips : EvenPieces(all_strips, kMostThreads / words)) {
      for (const int rows : EvenPieces(all_rows, kMostRows)) {
        for (const int down : EvenPieces(rows, kMostThreads / (words * strips))) {
          if (down * kMostTurns < rows) continue;
          for (const int stages : {1, 2}) {
            const Tiling tiling{slice, rows, strips, down, stages};
            if (auto plan = PlanOf(problem, pass, device, tiling, most_parts))
              plans.push_back(*plan);
          }
        }
      }
    }
  }
  return plans;
}

Plan Choose(const Problem& problem, Pass pass, int64_t workspace_bytes) {
  const DeviceLimits device = CurrentDevice();
  const auto& [rows, columns] = std::pair(problem.rows, problem.columns);
  const std::vector<int64_t> key = {device.ordinal,
                                    device.multiprocessors,
                                    device.shared_bytes,
                                    workspace_bytes,
                                    static_cast<int>(pass),
                                    problem.images,
                                    problem.channels,
                                    problem.element_bytes(),
                                    problem.normalises,
                                    problem.activation.index,
                                    problem.finishes,
                                    problem.finish.index,
                                    problem.measures,
                                    rows.length,
                                    rows.outputs,
                                    rows.size,
                                    rows.stride,
                                    rows.dilation,
                                    rows.padding,
                                    columns.length,
                                    columns.outputs,
                                    columns.size,
                                    columns.stride,
                                    columns.dilation,
                                    columns.padding};
  // The search takes about a millisecond.
  static std::mutex mutex;
  static std::map<std::vector<int64_t>, Plan> known;
  const std::lock_guard lock(mutex);
  if (const auto found = known.find(key); found != known.end()) return found->second;

  std::optional<std::pair<double, Plan>> best;
  for (const Plan& plan : Candidates(problem, pass, device, workspace_bytes)) {
    const double time = EstimatedMicroseconds(problem, pass, device, plan);
    if (!best || time < best->first) best = {time, plan};
  }
  if (!best) throw InvalidArgument("no tile of this depthwise layer fits in shared memory");
  return known[key] = best->second;
}

}  // namespace bn::cuda::depthwise
