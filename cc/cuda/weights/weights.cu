#include "cuda/common/once.h"
#include "cuda/common/packet.cuh"
#include "cuda/weights/weights.h"

namespace bn::cuda::weights {
namespace {

constexpr int kThreads = 256;
// Two neighbouring threads take a strip of one column, and so fill a whole sector of the result.
constexpr int kPacketRows = 8;
constexpr int kStripRows = 2 * kPacketRows;

struct PlacedPart : Part {
  int first_block;
  Divisor by_columns;
  Divisor by_strips;
};

struct Parameters {
  int count;
  PlacedPart parts[kMostParts];
};

template <typename Type>
BN_KERNEL(kThreads)
void PrepareWeights(BN_PARAMETER Parameters p) {
  int index = 0;
  while (index + 1 < p.count && p.parts[index + 1].first_block <= BlockIndex()) ++index;
  const PlacedPart& part = p.parts[index];

  const int thread = (BlockIndex() - part.first_block) * kThreads + ThreadIndex();
  const int column = part.by_columns.Remainder(thread / 2);
  const int strip = part.by_columns.Quotient(thread / 2);
  const int matrix = part.by_strips.Quotient(strip);
  const int row = part.by_strips.Remainder(strip) * kStripRows + thread % 2 * kPacketRows;
  if (matrix >= part.matrices || row >= part.rows) return;

  Lanes<Type> values;
  const int first = (matrix * part.rows + row) * part.columns + column;
  const auto gather = [&](auto stored) BN_INLINE {
    ForEachLane<Type>([&](int lane) {
      values[lane] = ElementOf<decltype(stored)>(part.source, first + lane * part.columns);
    });
  };
  part.is_wide ? gather(Float32{}) : gather(Type{});
  const float gain = part.gain ? part.gain[part.matrices > 1 ? matrix : column] : 1;
  ForEachLane<Type>([&](int lane) { values[lane] *= gain; });
  const int element = (matrix * part.columns + column) * part.rows + row;
  static_cast<Packet*>(part.result)[element / kPacketRows] = Narrow(values);
}

}  // namespace

void LoadKernels() {
  OncePerDevice([](const DeviceLimits& device) {
    LoadKernel(PrepareWeights<Float16>, device);
    LoadKernel(PrepareWeights<BFloat16>, device);
  });
}

void Prepare(const std::vector<Part>& parts, DataType type, void* stream) {
  LoadKernels();
  Parameters p{};
  int blocks = 0;
  for (const Part& part : parts) {
    const int strips = CeilDiv(part.rows, kStripRows);
    p.parts[p.count++] = {part, blocks, Divisor(part.columns), Divisor(strips)};
    blocks += CeilDiv(2 * part.matrices * strips * part.columns, kThreads);
  }
  const auto kernel =
      type == DataType::kFloat16 ? PrepareWeights<Float16> : PrepareWeights<BFloat16>;
  Launch(kernel, p, {blocks, kThreads}, stream);
}

}  // namespace bn::cuda::weights
