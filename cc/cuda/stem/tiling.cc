#include "cuda/stem/tiling.h"

#include <algorithm>

#include "error.h"

namespace bn::cuda::stem {
namespace {

constexpr int kMostPairsInRow = 8;
constexpr int kMostPairs = 64;

// Parts of equal size, and no larger than `most`.
int Evenly(int total, int most) { return CeilDiv(total, CeilDiv(total, most)); }

}  // namespace

Tiling TilingFor(const Problem& problem, const DeviceLimits& device, int fixed_bytes,
                 int octet_bytes, int most_resident) {
  const int across = CeilDiv(problem.columns.outputs, 2 * kOctet), down = problem.rows.outputs;
  const auto with = [&](int rows, int pairs) {
    const int octets = 2 * pairs;
    Tiling tiling{};
    tiling.steps = CeilDiv(problem.taps(), kStepTaps);
    tiling.rows = rows;
    tiling.row_octets = Divisor(octets);
    tiling.octets = rows * octets;
    tiling.input_columns = problem.columns.Span(octets * kOctet);
    tiling.tiles_across = Divisor(CeilDiv(across, pairs));
    tiling.tiles_down = Divisor(CeilDiv(down, rows));
    tiling.tiles = problem.images * tiling.tiles_down.value() * tiling.tiles_across.value();
    tiling.pixels = fixed_bytes + tiling.octets * octet_bytes;
    tiling.bytes = tiling.pixels + problem.rows.Span(rows) * tiling.input_columns * kMostInputs *
                                       BytesOf(problem.type);
    const int resident = std::min(most_resident, device.BlocksWithShared(tiling.bytes));
    tiling.blocks = std::min(tiling.tiles, device.multiprocessors * resident);
    return tiling;
  };
  // One block multiplies while another fetches, unless the weights leave no room for that.
  const int wanted = std::clamp(device.BlocksWithShared(3 * fixed_bytes / 2), 1, most_resident);
  const auto fits = [&](const Tiling& t) { return device.BlocksWithShared(t.bytes) >= wanted; };

  int pairs = Evenly(across, kMostPairsInRow);
  Tiling tiling = with(Evenly(down, kMostPairs / pairs), pairs);
  while (tiling.rows > 1 && (!fits(tiling) || tiling.tiles < device.multiprocessors)) {
    tiling = with(Evenly(down, tiling.rows - 1), pairs);
  }
  while (pairs > 1 && !fits(tiling)) tiling = with(1, pairs = Evenly(across, pairs - 1));
  if (tiling.blocks == 0) throw InvalidArgument("this stem does not fit shared memory");
  return tiling;
}

}  // namespace bn::cuda::stem
