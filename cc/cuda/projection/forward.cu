// A block takes tiles of rows, and each in *chunks* of four packets of inputs. They come through a
// ring of stages, with the chunk's weights. The order of a sum is free, so the packets that a
// thread has normalised are its part of the left factor as they are.
#include <algorithm>

#include "cuda/common/once.h"
#include "cuda/common/totals.cuh"
#include "cuda/projection/shared.cuh"
#include "error.h"

namespace bn::cuda::projection {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpThreads;
constexpr int kWarpRows = 8 * kPackets;
constexpr int kTileRows = kWarps * kWarpRows;
constexpr int kStages = 4;
constexpr int kSlotsBytes = kThreads * kPacketBytes;

// What the registers allow.
constexpr int Resident(int groups) { return groups == 1 ? 4 : groups == 2 ? 3 : 2; }

// One packet of each row of x.
struct alignas(kPacketBytes) Column {
  const Packet* first;
  uint32_t row_bytes;
};

struct Parameters {
  Problem problem;
  Buffers buffers;
  int chunks;
  int tiles;
  int blocks;
  AffineTable affine;
  // Byte offsets. The stages start at zero.
  int columns;
  int vectors;  // The finish's gains and shifts, and then each warp's shifts for the moments.
};

template <typename Type, int kGroups>
class Fetcher {
 public:
  static constexpr int kStageBytes = (kPackets + kGroups) * kSlotsBytes;

  BN_DEVICE explicit Fetcher(const Parameters& p) : p_(p), tile_(BlockIndex()) {}

  BN_DEVICE void Next() {
    if (tile_ < p_.tiles) Fetch();
    CloseCopyBatch();
    stage_ = stage_ == (kStages - 1) * kStageBytes ? 0 : stage_ + kStageBytes;
    if (++chunk_ < p_.chunks) return;
    chunk_ = 0;
    tile_ += p_.blocks;
  }

 private:
  BN_DEVICE void Fetch() const {
    const int lane = LaneIndex(), packet = chunk_ * 4 + lane % 4;
    const int packets = p_.problem.inputs / kLanesOf<Type>;
    Packet* const slot = &SharedAt<Packet>(stage_) + ThreadIndex();
    const Column column = (&SharedAt<Column>(p_.columns))[packet];
    const int row = tile_ * kTileRows + WarpIndex() * kWarpRows + lane / 4;
    Unrolled<kPackets>([&](int i) {
      StartPacketCopyOrZeros(slot + i * kThreads, column.first, row + 8 * i, column.row_bytes,
                             packet < packets && row + 8 * i < p_.problem.rows);
    });
    // Each warp fetches one right factor of a group. In this order, a thread's results from all
    // four are neighbouring channels.
    const int channel = lane / 8 * 8 + 2 * WarpIndex() + lane / 4 % 2;
    Unrolled<kGroups>([&](int group) {
      const int own = group * kGroupChannels + channel;
      StartPacketCopyOrZeros(slot + (kPackets + group) * kThreads, p_.buffers.weights,
                             own * packets + packet, kPacketBytes,
                             packet < packets && own < p_.problem.channels);
    });
  }

  const Parameters& p_;
  int tile_;
  int chunk_ = 0;
  int stage_ = 0;
};

using GroupSums = float[4][kBands][4];

template <typename Type, int kGroups>
BN_DEVICE void MultiplyChunk(const Parameters& p, int stage, int chunk,
                             GroupSums (&sums)[kGroups]) {
  const Packet* const slots = &SharedAt<Packet>(stage);
  Packet h[kPackets] = {};
  ForEachPacket(p.problem.activation, p.affine.OfPacket<Type>(chunk * 4 + LaneIndex() % 4), h,
                [&](const auto& norm, int i, Packet& packet) BN_INLINE {
                  const Packet x = slots[i * kThreads + ThreadIndex()];
                  packet = Factors<Type>(norm.ActivatedPacket(norm.Normalised(Widen<Type>(x))));
                });
  Unrolled<4 * kGroups>([&](int j) {
    const Packet right = slots[kPackets * kThreads + j * kWarpThreads + LaneIndex()];
    Unrolled<2 * kBands>([&](int i) {
      const int band = i % kBands, word = i / kBands * 2;
      const uint32_t *upper = &h[2 * band].words[word], *lower = &h[2 * band + 1].words[word];
      Type::MultiplyAdd({upper[0], lower[0], upper[1], lower[1]}, right.words[word],
                        right.words[word + 1], sums[j / 4][j % 4][band]);
    });
  });
}

// Eight channels of a row, whatever their type.
using Row = Lanes<BFloat16>;

// Each thread of a quad has its own 8 channels, and gets the two totals of one of them.
BN_DEVICE Pair<float> TotalsOverQuads(const Row& sums, const Row& squares) {
  float values[16];
  Unrolled<16>([&](int i) { values[i] = (i % 2 ? squares : sums)[i / 2]; });
  Unrolled<3>([&](int round) {
    const int half = 8 >> round, distance = 16 >> round;
    const bool is_upper = LaneIndex() & distance;
    Unrolled<8>([&](int i) {
      if (i >= half) return;
      const float lower = values[i], upper = values[i + half];
      const uint32_t theirs = SwapInWarp(BitsOfFloat(is_upper ? lower : upper), distance);
      values[i] = (is_upper ? upper : lower) + FloatFromBits(theirs);
    });
  });
  return {values[0], values[1]};
}

BN_DEVICE int MeasuredChannel() { return LaneIndex() % 4 * 8 + LaneIndex() / 4; }

// Adds the first `rows` of the warp's rows to the moments of the thread's `MeasuredChannel`.
// `shifts` is where the group's are, which the first rows set to their mean.
BN_DEVICE void Measure(const Row (&y)[kPackets], int rows, bool is_first, int shifts,
                       Pair<float>& moments) {
#pragma unroll 1
  for (bool finds_shift = is_first;; finds_shift = false) {
    const Row shift = LanesAt<BFloat16>(shifts + LaneIndex() % 4 * 8 * sizeof(float));
    Row sums{}, squares{};
    Unrolled<kPackets>([&](int i) {
      if (LaneIndex() / 4 + 8 * i >= rows) return;
      Unrolled<8>([&](int lane) {
        const float deviation = y[i][lane] - shift[lane];
        sums[lane] += deviation;
        squares[lane] = fmaf(deviation, deviation, squares[lane]);
      });
    });
    const Pair<float> totals = TotalsOverQuads(sums, squares);
    if (!finds_shift) {
      moments = {moments.first + totals.first, moments.second + totals.second};
      return;
    }
    SyncWarp();
    (&SharedAt<float>(shifts))[MeasuredChannel()] = totals.first / rows;
    SyncWarp();
  }
}

BN_DEVICE void Finish(const Parameters& p, int channel, Row (&y)[kPackets]) {
  const Row gain = LanesAt<BFloat16>(p.vectors + channel * sizeof(float));
  const Row shift = LanesAt<BFloat16>(p.vectors + (kMostChannels + channel) * sizeof(float));
  const int index = p.problem.finish.index;
  const float least = index == kIndexOf<None> ? -INFINITY : 0;
  const float most = index == kIndexOf<Relu6> ? 6 : INFINITY;
  Unrolled<8 * kPackets>([&](int i) {
    float& value = y[i / 8][i % 8];
    value = fmaf(value, gain[i % 8], shift[i % 8]);
    value = Smaller(Larger(value, least), most);
  });
}

// Leaves each value as it was stored.
template <typename Type>
BN_DEVICE void Store(const Parameters& p, int64_t element, bool enabled, Row& y) {
  Unrolled<8 / kLanesOf<Type>>([&](int part) {
    Lanes<Type> lanes;
    ForEachLane<Type>([&](int lane) { lanes[lane] = y[part * kLanesOf<Type> + lane]; });
    const Packet packet = Narrow(lanes);
    StorePacket(static_cast<typename Type::Bits*>(p.buffers.y) + element + part * kLanesOf<Type>,
                packet.words, CachePolicy::Keep(), enabled);
    lanes = Widen<Type>(packet);
    ForEachLane<Type>([&](int lane) { y[part * kLanesOf<Type> + lane] = lanes[lane]; });
  });
}

BN_DEVICE int ShiftsOf(const Parameters& p, int group) {
  return p.vectors + ((2 + WarpIndex()) * kMostChannels + group * kGroupChannels) * sizeof(float);
}

template <typename Type>
BN_DEVICE void ShareTables(const Parameters& p) {
  for (int packet = ThreadIndex(); packet < 4 * p.chunks; packet += kThreads) {
    const InPiece in = FindInPieces(p.buffers.pieces, kLanesOf<Type>, packet);
    (&SharedAt<Column>(p.columns))[packet] = {static_cast<const Packet*>(in.x) + in.packet,
                                              static_cast<uint32_t>(in.packets * kPacketBytes)};
  }
  static_assert(kThreads == kMostChannels);
  float* const entry = &SharedAt<float>(p.vectors) + ThreadIndex();
  const bool finishes = p.problem.finishes && ThreadIndex() < p.problem.channels;
  entry[0] = finishes ? p.buffers.gain[ThreadIndex()] : 0;
  entry[kMostChannels] = finishes ? p.buffers.shift[ThreadIndex()] : 0;
  Unrolled<kWarps>([&](int warp) { entry[(2 + warp) * kMostChannels] = 0; });
}

template <int kGroups>
BN_DEVICE void HandInMoments(const Parameters& p, int count, const Pair<float> (&own)[kGroups]) {
  Moments* const table = &SharedAt<Moments>(0);
  SyncBlock();
  Unrolled<kGroups>([&](int group) {
    const float shift = (&SharedAt<float>(ShiftsOf(p, group)))[MeasuredChannel()];
    table[WarpIndex() * kMostChannels + group * kGroupChannels + MeasuredChannel()] = {
        static_cast<float>(count), shift, own[group].first, own[group].second};
  });
  SyncBlock();
  if (ThreadIndex() >= p.problem.channels) return;
  Moments parts[kWarps];
  Unrolled<kWarps>([&](int warp) { parts[warp] = table[warp * kMostChannels + ThreadIndex()]; });
  auto* const left = static_cast<Moments*>(p.buffers.workspace.data);
  left[BlockIndex() * p.problem.channels + ThreadIndex()] = Moments::Merge(parts);
}

template <typename Type, int kGroups>
BN_CROWDED_KERNEL(kThreads, Resident(kGroups))
void ProjectionForward(BN_PARAMETER Parameters p) {
  constexpr int kStageBytes = Fetcher<Type, kGroups>::kStageBytes;
  ShareTables<Type>(p);
  SyncBlock();
  Fetcher<Type, kGroups> fetcher(p);
#pragma unroll 1
  for (int stage = 1; stage < kStages; ++stage) fetcher.Next();
  p.affine.Fill(p.problem, p.buffers, 0);

  Pair<float> moments[kGroups] = {};
  int count = 0, stage = 0;
#pragma unroll 1
  for (int tile = BlockIndex(); tile < p.tiles; tile += p.blocks) {
    GroupSums sums[kGroups] = {};
#pragma unroll 1
    for (int chunk = 0; chunk < p.chunks; ++chunk) {
      AwaitCopies<kStages - 2>();
      SyncBlock();
      fetcher.Next();
      MultiplyChunk<Type>(p, stage, chunk, sums);
      stage = stage == (kStages - 1) * kStageBytes ? 0 : stage + kStageBytes;
    }

    const int first_row = tile * kTileRows + WarpIndex() * kWarpRows;
    const int left = p.problem.rows - first_row, rows = left < kWarpRows ? left : kWarpRows;
    if (rows <= 0) continue;
    Unrolled<kGroups>([&](int group) BN_INLINE {
      const int channel = group * kGroupChannels + LaneIndex() % 4 * 8;
      Row y[kPackets];
      Unrolled<8 * kPackets>([&](int index) {
        const int i = index / 8, lane = index % 8;
        y[i][lane] = sums[group][lane / 2][i / 2][i % 2 * 2 + lane % 2];
      });
      if (p.problem.finishes) Finish(p, channel, y);
      Unrolled<kPackets>([&](int i) {
        const int row = LaneIndex() / 4 + 8 * i;
        Store<Type>(p, int64_t{first_row + row} * p.problem.channels + channel,
                    row < rows && channel < p.problem.channels, y[i]);
      });
      if (p.problem.measures) Measure(y, rows, count == 0, ShiftsOf(p, group), moments[group]);
    });
    count += rows;
  }
  if (p.problem.measures) HandInMoments(p, count, moments);
}

BN_KERNEL(kTotalThreads) void ProjectionMoments(BN_PARAMETER Parameters p) {
  ForEachTotal<Moments>(p.buffers.workspace, p.blocks, p.problem.channels,
                        [&](int channel, const Moments& total) {
                          p.buffers.y_mean[channel] = total.Mean();
                          p.buffers.y_var[channel] = total.Variance();
                          p.buffers.y_count[channel] = total.count;
                        });
}

constexpr auto kKernelOf = [](auto type, auto groups) -> void (*)(Parameters) {
  return ProjectionForward<decltype(type), decltype(groups)::value>;
};

}  // namespace

void LoadForwardKernels() {
  OncePerDevice([](const DeviceLimits& device) {
    LoadEach(kKernelOf, device);
    LoadKernel(ProjectionMoments, device);
  });
}

void Forward(const Problem& problem, const Buffers& buffers, void* stream) {
  LoadForwardKernels();
  const DeviceLimits device = CurrentDevice();
  const int chunk_inputs = 4 * kPacketBytes / BytesOf(problem.type);
  Parameters p{problem, buffers, CeilDiv(problem.inputs, chunk_inputs),
               CeilDiv(problem.rows, kTileRows)};
  p.affine = {kStages * (kPackets + problem.groups()) * kSlotsBytes, p.chunks * chunk_inputs};
  p.columns = p.affine.offset + 3 * p.affine.count * sizeof(float);
  p.vectors = p.columns + 4 * p.chunks * sizeof(Column);
  const int bytes = p.vectors + (2 + kWarps) * kMostChannels * sizeof(float);

  const int resident = std::min(Resident(problem.groups()), device.BlocksWithShared(bytes));
  int64_t blocks = std::min(p.tiles, device.multiprocessors * resident);
  if (problem.measures) {
    blocks =
        std::min<int64_t>(blocks, buffers.workspace.bytes / problem.channels / sizeof(Moments));
  }
  if (blocks == 0) throw InvalidArgument("this layer does not fit shared memory or the workspace");
  p.blocks = static_cast<int>(blocks);
  Launch(KernelFor(kKernelOf, problem.type, problem.groups()), p, {p.blocks, kThreads, bytes},
         stream);
  if (!problem.measures) return;
  Launch(ProjectionMoments, p, GridForTotals<Moments>(p.blocks, problem.channels), stream);
}

}  // namespace bn::cuda::projection
