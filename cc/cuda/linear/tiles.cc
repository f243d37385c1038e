#include "cuda/linear/tiles.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <tuple>

#include "error.h"

namespace bn::cuda::linear {
namespace {

constexpr int kReservedPerBlock = 1024;
constexpr int kMostStages = 4;

int RoundUp(int value, int multiple) { return CeilDiv(value, multiple) * multiple; }

// What one block leaves in the workspace, together with those of the other slices.
int64_t PartBytes(const Work& work) {
  if (work.pass == Pass::kMoments) return int64_t{work.columns} * kPacketBytes;
  return work.pass == Pass::kSums ? Products{work.inputs, work.columns}.size() * sizeof(float) : 0;
}

bool DivideProducts(const Work& work, Plan& plan) {
  plan.input_warps = CeilDiv(plan.depth, kWarpColumns);
  plan.strip_warps = plan.warps / plan.input_warps;
  // A packet of ones follows the inputs.
  const int all_gram_strips = CeilDiv(work.inputs + kLanes, kStripColumns);
  const int own_strips = plan.slice_columns / kStripColumns;
  const int room = kMostStrips * plan.strip_warps - own_strips;
  if (room <= 0) return false;
  // Few channels leave too few slices for x's strips, so some lie past the last channel.
  if (plan.column_warps == 1) plan.slices = std::max(plan.slices, CeilDiv(all_gram_strips, room));
  plan.gram_strips = CeilDiv(all_gram_strips, plan.slices);
  plan.strips = CeilDiv(own_strips + plan.gram_strips, plan.strip_warps);
  return plan.gram_strips <= room && !(work.direct && plan.slices > 1);
}

void LayOut(const Work& work, Plan& plan) {
  plan.x_pitch = plan.depth * kElementBytes + kPacketBytes;
  plan.slice_pitch = plan.slice_columns * kElementBytes + kPacketBytes;
  plan.first_plane = plan.tile_rows * plan.x_pitch;
  plan.plane_bytes = plan.tile_rows * plan.slice_pitch;
  plan.gate_words = plan.first_plane + work.planes * plan.plane_bytes;
  const int packets = plan.tile_rows * plan.slice_columns / kLanes;
  plan.stage_bytes = plan.gate_words + work.gated * packets * static_cast<int>(sizeof(uint32_t));

  // The correction multiplies by two matrices, which add up to one of higher precision.
  const bool multiplies = work.pass != Pass::kSums || work.repeats_product || work.direct;
  const int matrices = work.pass == Pass::kCorrect ? 2 : multiplies;
  // At the end, the warps merge their summaries where the stages were.
  plan.weights =
      std::max(plan.stages * plan.stage_bytes, plan.row_warps * plan.slice_columns * kPacketBytes);
  plan.scaled = plan.weights + matrices * plan.depth * plan.slice_pitch;
  plan.table = plan.scaled + work.direct * plan.plane_bytes;
  // Three floats for each column, one for each input, and one for each warp.
  plan.bytes = plan.table + (3 * plan.slice_columns + plan.depth + kMostWarps) * sizeof(float);
}

}  // namespace

std::optional<Plan> MakePlan(const Work& work, const DeviceLimits& device,
                             const Geometry& geometry) {
  Plan plan{};
  static_cast<Geometry&>(plan) = geometry;
  plan.depth = RoundUp(work.inputs, 16);
  plan.tile_rows = geometry.row_warps * geometry.bands * kBandRows;
  plan.slice_columns = geometry.column_warps * kWarpColumns;
  plan.slices = CeilDiv(work.columns, plan.slice_columns);
  plan.tiles = CeilDiv(work.rows, plan.tile_rows);
  plan.input_packets = Divisor(work.inputs / kLanes);
  if (work.pass == Pass::kSums && !DivideProducts(work, plan)) return std::nullopt;
  LayOut(work, plan);
  if ((plan.bytes + kReservedPerBlock) * geometry.resident >
      device.shared_bytes + kReservedPerBlock) {
    return std::nullopt;
  }

  int64_t row_blocks = std::max(1, device.multiprocessors * geometry.resident / plan.slices);
  if (PartBytes(work) > 0)
    row_blocks = std::min(row_blocks, work.workspace_bytes / PartBytes(work));
  plan.row_blocks = static_cast<int>(std::min(row_blocks, plan.tiles));
  return plan.row_blocks > 0 ? std::optional(plan) : std::nullopt;
}

std::vector<Plan> CandidatePlans(const Work& work, const DeviceLimits& device) {
  const int all_columns = CeilDiv(work.columns, kWarpColumns);
  const auto band_choices = work.pass == Pass::kSums      ? std::vector{1, 2, 4}
                            : work.pass == Pass::kMoments ? std::vector{2, 4}
                                                          : std::vector{2};
  std::vector<Plan> plans;
  for (int column_warps = 1; column_warps <= std::min(all_columns, kMostWarps); ++column_warps) {
    // A narrower slice would do, with no more of them.
    if (CeilDiv(all_columns, CeilDiv(all_columns, column_warps)) < column_warps) continue;
    for (int resident = 1; resident * column_warps <= kMostWarps && resident <= 4; resident *= 2) {
      for (int row_warps = kMostWarps / resident / column_warps; row_warps > 0;
           row_warps = row_warps * 2 / 3) {
        const int warps =
            work.pass == Pass::kSums ? kMostWarps / resident : column_warps * row_warps;
        for (const int bands : band_choices) {
          // A single stage overlaps nothing, and is a last resort.
          const size_t before = plans.size();
          for (int stages = kMostStages; stages > (plans.size() > before); --stages) {
            const auto plan =
                MakePlan(work, device, {column_warps, row_warps, bands, warps, stages, resident});
            if (plan) plans.push_back(*plan);
          }
        }
      }
    }
  }
  return plans;
}

Plan ChoosePlan(const Work& work, const DeviceLimits& device) {
  constexpr size_t kMostRemembered = 4096;
  const auto key = std::make_tuple(
      work.pass, work.rows, work.inputs, work.columns, work.tensors, work.activation_cost,
      work.workspace_bytes, work.planes, work.gated, work.repeats_product, work.direct,
      device.multiprocessors, device.shared_bytes, device.bytes_per_microsecond);
  static std::mutex mutex;
  static std::map<std::decay_t<decltype(key)>, Plan> chosen;
  const std::lock_guard lock(mutex);
  if (const auto found = chosen.find(key); found != chosen.end()) return found->second;
  if (chosen.size() == kMostRemembered) chosen.clear();

  const std::vector<Plan> plans = CandidatePlans(work, device);
  if (plans.empty())
    throw InvalidArgument("this layer does not fit shared memory or the workspace");
  const auto is_faster = [&](const Plan& a, const Plan& b) {
    return EstimateMicroseconds(work, device, a) < EstimateMicroseconds(work, device, b);
  };
  return chosen[key] = *std::min_element(plans.begin(), plans.end(), is_faster);
}

}  // namespace bn::cuda::linear
