#include "cuda/linear/tiles.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <tuple>
#include <utility>

#include "error.h"

namespace bn::cuda::linear {
namespace {

constexpr int kMostAhead = 3;
constexpr int kMostStripWarps = 6;

// What one block leaves in the workspace, together with those of the other slices.
int64_t PartBytes(const Work& work) {
  return work.pass == Pass::kSums ? Products{work.inputs, work.columns}.size() * sizeof(float) : 0;
}

int InputWarps(const Work& work) { return CeilDiv(work.inputs, kWarpColumns); }

bool DivideProducts(const Work& work, Plan& plan) {
  plan.input_warps = InputWarps(work);
  const int strip_warps = (plan.warps - plan.band_warps) / plan.input_warps;
  // A packet of ones follows the inputs.
  plan.all_gram_strips = CeilDiv(work.inputs + kLanes, kStripColumns);
  const int own_strips = plan.slice_columns / kStripColumns;
  const int room = kMostStrips * strip_warps - own_strips;
  if (room <= 0) return false;
  // Few channels leave too few slices for x's strips, so some lie past the last channel.
  if (plan.column_warps == 1)
    plan.slices = std::max(plan.slices, CeilDiv(plan.all_gram_strips, room));
  plan.gram_strips = CeilDiv(plan.all_gram_strips, plan.slices);
  plan.strips = CeilDiv(own_strips + plan.gram_strips, strip_warps);

  --plan.ahead;  // The products are one tile behind.
  plan.writes_scaled = work.scaled;
  plan.gate_bytes = work.rows * work.columns / 8;
  if (work.direct) {
    plan.direct_inputs = work.inputs <= 16 ? 16 : 32;
    plan.direct_parts = CeilDiv(work.inputs, plan.direct_inputs);
  }
  return plan.gram_strips <= room && (!work.direct || (plan.slices == 1 && plan.direct_parts <= 2));
}

void LayOut(const Work& work, Plan& plan) {
  constexpr int kWordBytes = 4;
  plan.x_pitch = plan.depth * work.element_bytes + kPacketBytes;
  plan.slice_pitch = plan.slice_columns * kLaneBytes + kPacketBytes;
  plan.matrix_bytes =
      work.element_bytes == 2 ? plan.depth * plan.slice_pitch : plan.slice_columns * plan.x_pitch;
  plan.first_plane = plan.tile_rows * plan.x_pitch;
  plan.plane_bytes = plan.tile_rows * plan.slice_pitch;
  plan.gate_words = plan.first_plane + work.planes * plan.plane_bytes;
  const int packets = plan.tile_rows * plan.slice_columns / kLanes;
  plan.stage_bytes = plan.gate_words + work.gated * packets * kWordBytes;
  plan.last_stage = (plan.stages - 1) * plan.stage_bytes;

  const auto append = [&](int bytes) { return std::exchange(plan.bytes, plan.bytes + bytes); };
  append(plan.stages * plan.stage_bytes);
  // The correction multiplies by two matrices, which add up to one of higher precision.
  const int matrices = work.pass == Pass::kCorrect ? 2 : work.repeats_product;
  plan.weights = append(matrices * plan.matrix_bytes);
  plan.scaled = append(plan.direct_parts * plan.direct_inputs * plan.slice_pitch);
  plan.affine = append(3 * plan.slice_columns * kWordBytes);
  plan.shifts = append(plan.depth * kWordBytes);
  plan.input_table = append(work.loads_norm * 3 * plan.depth * kWordBytes);
  plan.sums = append(2 * plan.row_warps * plan.slice_columns * kWordBytes);
  plan.maxima = append(kMostWarps * kWordBytes);
}

// Calls `visit(row_warps, warps)` for some ways to use at most `most` warps.
template <typename Visit>
void ForEachTeam(const Work& work, int column_warps, int most, Visit visit) {
  const int input_warps = work.pass == Pass::kSums ? InputWarps(work) : 0;
  for (int strip_warps = 1; strip_warps <= (input_warps ? kMostStripWarps : 1); ++strip_warps) {
    const int others = input_warps * strip_warps;
    for (int row_warps = (most - others) / column_warps; row_warps > 0;
         row_warps = row_warps * 2 / 3) {
      visit(row_warps, column_warps * row_warps + others);
    }
  }
}

}  // namespace

std::optional<Plan> MakePlan(const Work& work, const DeviceLimits& device,
                             const Geometry& geometry) {
  Plan plan{};
  static_cast<Geometry&>(plan) = geometry;
  plan.depth = RoundUp(work.inputs, kStepBytes / work.element_bytes);
  plan.band_warps = geometry.column_warps * geometry.row_warps;
  plan.tile_rows = geometry.row_warps * geometry.bands * kBandRows;
  plan.slice_columns = geometry.column_warps * kWarpColumns;
  plan.slices = CeilDiv(work.columns, plan.slice_columns);
  const int64_t tiles = CeilDiv(work.rows, plan.tile_rows);
  plan.tiles = static_cast<int>(tiles);
  plan.last_rows = static_cast<int>(work.rows - (tiles - 1) * plan.tile_rows);
  plan.ahead = geometry.stages - 1;
  plan.input_packets = Divisor(work.inputs * work.element_bytes / kPacketBytes);
  plan.input_rows = plan.band_warps * kWarpThreads / plan.input_packets.value();
  if (tiles > kMostTiles || plan.input_rows == 0) return std::nullopt;
  if (work.pass == Pass::kSums && !DivideProducts(work, plan)) return std::nullopt;
  LayOut(work, plan);
  if (device.BlocksWithShared(plan.bytes) < geometry.resident) return std::nullopt;

  int64_t row_blocks = std::max(1, device.multiprocessors * geometry.resident / plan.slices);
  if (PartBytes(work) > 0)
    row_blocks = std::min(row_blocks, work.workspace_bytes / PartBytes(work));
  plan.row_blocks = static_cast<int>(std::min(row_blocks, tiles));
  plan.tile_step = work.pass == Pass::kCorrect ? -plan.row_blocks : plan.row_blocks;
  return plan.row_blocks > 0 ? std::optional(plan) : std::nullopt;
}

std::vector<Plan> CandidatePlans(const Work& work, const DeviceLimits& device) {
  const int all_columns = CeilDiv(work.columns, kWarpColumns);
  const bool is_sums = work.pass == Pass::kSums;
  const auto band_choices = is_sums ? std::vector{1, 2, 3, 4, 8} : std::vector{2, 4};
  std::vector<Plan> plans;
  for (int column_warps = 1; column_warps <= std::min(all_columns, kMostWarps); ++column_warps) {
    // A narrower slice would do, with no more of them.
    if (CeilDiv(all_columns, CeilDiv(all_columns, column_warps)) < column_warps) continue;
    for (int resident = 1; resident <= 4; resident *= 2) {
      ForEachTeam(work, column_warps, kMostWarps / resident, [&](int row_warps, int warps) {
        for (const int bands : band_choices) {
          for (int stages = 2; stages <= kMostAhead + 1 + is_sums; ++stages) {
            const auto plan =
                MakePlan(work, device, {column_warps, row_warps, bands, warps, stages, resident});
            if (plan) plans.push_back(*plan);
          }
        }
      });
    }
  }
  return plans;
}

Plan ChoosePlan(const Work& work, const DeviceLimits& device) {
  constexpr size_t kMostRemembered = 4096;
  const auto key =
      std::make_tuple(work.pass, work.rows, work.inputs, work.columns, work.element_bytes,
                      work.tensors, work.activation_cost, work.workspace_bytes, work.planes,
                      work.gated, work.repeats_product, work.direct, work.scaled, work.loads_norm,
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
