// The pass of products. It computes z transposed, so that a thread has many points of few channels,
// and a warp keeps the weights of its 32 channels in registers.
#include "cuda/common/once.h"
#include "cuda/common/store.cuh"
#include "cuda/common/totals.cuh"
#include "cuda/maximum/tile.cuh"

namespace bn::cuda::maximum {
namespace {

// Float32 weights take half of a thread's registers, so a multiprocessor holds only eight warps.
constexpr int kThreads = 4 * kWarpThreads;
constexpr int kResident = 2;
// A thread has 4 channels that lie 8 apart, and 8 points of each.
constexpr int kOwnChannels = 4;
constexpr int kOwnPoints = 8;

using Values = float[kOwnChannels][kOwnPoints];

// Counted from the thread's first.
BN_DEVICE constexpr int OwnPoint(int i) { return i / 2 * 8 + i % 2; }

// Rows are padded with zeros to one of two lengths.
constexpr int DepthFor(int inputs) {
  return inputs <= kMostInputs / 2 ? kMostInputs / 2 : kMostInputs;
}

// An odd number of packets, so that any eight rows lie in different banks.
BN_HOST_DEVICE constexpr int PitchOf(int packets) { return (packets + 1) * kPacketBytes; }

// A thread's packets of the next tile. They pass through registers, where float32 is rounded.
template <typename Type, int kPackets>
class Inputs {
 public:
  BN_DEVICE void Fetch(const Parameters& p, int index) {
    const Tile tile(p, index);
    const int per_row = p.problem.inputs / kLanesOf<Type>;
    const int rows = index < p.problem.tiles() && Column() < per_row ? tile.rows : 0;
    const Packet* first =
        static_cast<const Packet*>(p.buffers.x) + (tile.first_row + Row()) * per_row + Column();
    Unrolled<kTurns>([&](int i) {
      packets_[i] = {};
      LoadPacket(first + i * kRows * per_row, packets_[i].words, CachePolicy::Keep(),
                 Row() + i * kRows < rows);
    });
  }

  BN_DEVICE void Share(int stage) const {
    Unrolled<kTurns>([&](int i) {
      SharedAt<Packet>(stage + (Row() + i * kRows) * PitchOf(kPackets) + Column() * kPacketBytes) =
          Factors<Type>(packets_[i]);
    });
  }

 private:
  static constexpr int kRows = kThreads / kPackets;
  static constexpr int kTurns = kTilePoints / kRows;

  static BN_DEVICE int Row() { return ThreadIndex() / kPackets; }
  static BN_DEVICE int Column() { return ThreadIndex() % kPackets; }

  Packet packets_[kTurns];
};

// A warp's weights, negated where the scale is negative.
template <typename Type, int kPackets>
class Weights {
 public:
  BN_DEVICE Weights(const Parameters& p, int first_channel) {
    constexpr uint32_t kSigns = kBytesOf<Type> == 2 ? 0x80008000 : 0x80000000;
    const int per_row = p.problem.inputs / kLanesOf<Type>;
    Unrolled<kOwnChannels>([&](int j) {
      const int channel = first_channel + 8 * j;
      const bool exists = channel < p.problem.channels;
      const uint32_t signs = exists && p.buffers.scale[channel] < 0 ? kSigns : 0;
      const uint32_t* row =
          static_cast<const uint32_t*>(p.buffers.weights) + channel * per_row * 4 + LaneIndex() % 4;
      Unrolled<kPackets>([&](int k) {
        const uint32_t word = exists && k < per_row ? row[4 * k] : 0;
        words_[j / 2][k / 2][k % 2 * 2 + j % 2] = Type::Factor(word) ^ signs;
      });
    });
  }

  BN_DEVICE void Multiply(int stage, Values& z) const {
    const int first = stage + LaneIndex() % 8 * PitchOf(kPackets) + LaneIndex() / 8 * kPacketBytes;
    float sums[2][4][4] = {};
    Unrolled<kPackets / 4>([&](int k) {
      uint32_t x[4][4];
      Unrolled<4>([&](int n) {
        const int offset = 8 * n * PitchOf(kPackets) + 4 * k * kPacketBytes;
        LoadMatrices<false>(&SharedAt<char>(first + offset), x[n]);
      });
      Unrolled<16>([&](int i) {
        const int step = i / 8, n = i / 2 % 4, m = i % 2;
        Type::MultiplyAdd(words_[m][2 * k + step], x[n][2 * step], x[n][2 * step + 1], sums[m][n]);
      });
    });
    Unrolled<kOwnChannels>([&](int j) {
      Unrolled<kOwnPoints>([&](int i) { z[j][i] = sums[j / 2][i / 2][j % 2 * 2 + i % 2]; });
    });
  }

 private:
  uint32_t words_[2][kPackets / 2][4];
};

BN_DEVICE float SumInQuad(float value) {
  value += Swapped(value, 1);
  return value + Swapped(value, 2);
}

// In these, `has(i)` tells whether the tile has the thread's point.
template <typename Has>
BN_DEVICE float SumOf(const float (&z)[kOwnPoints], Has has) {
  float sum = 0;
  Unrolled<kOwnPoints>([&](int i) { sum += has(i) ? z[i] : 0; });
  return SumInQuad(sum);
}

template <typename Has>
BN_DEVICE float PeakOf(const float (&z)[kOwnPoints], Has has) {
  float peak = has(0) ? z[0] : -INFINITY;
  Unrolled<kOwnPoints - 1>([&](int i) { peak = Larger(peak, has(i + 1) ? z[i + 1] : -INFINITY); });
  peak = Larger(peak, Swapped(peak, 1));
  return Larger(peak, Swapped(peak, 2));
}

template <typename Has>
BN_DEVICE uint32_t MarksOf(const float (&z)[kOwnPoints], Has has, float peak) {
  uint32_t marks = 0;
  Unrolled<kOwnPoints>([&](int i) { marks |= has(i) && z[i] == peak ? 1u << OwnPoint(i) : 0; });
  marks <<= LaneIndex() % 4 * 2;
  marks |= SwapInWarp(marks, 1);
  return marks | SwapInWarp(marks, 2);
}

// All threads of a quad find `result(j)` for its four channels, and each keeps one.
template <typename Result>
BN_DEVICE auto KeptOf(Result result) {
  auto kept = result(0);
  Unrolled<kOwnChannels - 1>([&](int j) {
    const auto other = result(j + 1);
    kept = LaneIndex() % 4 == j + 1 ? other : kept;
  });
  return kept;
}

template <typename Type, int kDepth>
BN_CROWDED_KERNEL(kThreads, kResident)
void MaximumPeaks(BN_PARAMETER Parameters p) {
  constexpr int kPackets = kDepth / kLanesOf<Type>;
  constexpr int kStageBytes = kTilePoints * PitchOf(kPackets);
  const Buffers& b = p.buffers;
  const int channels = p.problem.channels;
  const int part = BlockIndex() / p.slices;
  const int warp_channel =
      BlockIndex() % p.slices * kThreads + SameInWarp(WarpIndex()) * kWarpThreads;
  const int kept_channel = warp_channel + LaneIndex() / 4 + LaneIndex() % 4 * 8;
  const bool keeps = kept_channel < channels;

  Inputs<Type, kPackets> inputs;
  inputs.Fetch(p, part);
  const Weights<Type, kPackets> weights(p, warp_channel + LaneIndex() / 4);
  const bool all_tie = keeps && b.scale[kept_channel] == 0;
  const bool needs_sums = AnyInBlock(all_tie);
  Moments moments[kOwnChannels] = {};
  int count = 0;

#pragma unroll 1
  for (int index = part, stage = 0; index < p.problem.tiles(); index += p.parts) {
    stage = kStageBytes - stage;
    inputs.Share(stage);
    SyncBlock();
    inputs.Fetch(p, index + p.parts);
    if (warp_channel >= channels) continue;
    Values z;
    weights.Multiply(stage, z);

    const int rows = Tile(p, index).rows;
    const int64_t entry = int64_t{index} * channels + kept_channel;
    const auto reduce = [&](auto has) BN_INLINE {
      float peaks[kOwnChannels];
      float kept = KeptOf([&](int j) { return peaks[j] = PeakOf(z[j], has); });
      if (b.marks) {
        const uint32_t marks = KeptOf([&](int j) { return MarksOf(z[j], has, peaks[j]); });
        if (keeps) b.marks[entry] = all_tie ? 0 : marks;
      }
      if (needs_sums) {
        const float sum = KeptOf([&](int j) { return SumOf(z[j], has); });
        kept = all_tie ? sum : kept;
      }
      if (keeps) b.peaks[entry] = kept;
      if (!b.mean) return;
      // The mean of a block's first tile is close enough to that of all, whatever the data.
      if (count == 0) {
        Unrolled<kOwnChannels>([&](int j) { moments[j].shift = SumOf(z[j], has) / rows; });
      }
      Unrolled<kOwnChannels * kOwnPoints>([&](int i) {
        if (has(i / kOwnChannels))
          moments[i % kOwnChannels].Add(z[i % kOwnChannels][i / kOwnChannels]);
      });
    };
    if (rows == kTilePoints) {
      reduce([](int) { return true; });
    } else {
      reduce([&](int i) { return LaneIndex() % 4 * 2 + OwnPoint(i) < rows; });
    }
    count += rows;
  }

  if (!b.mean) return;
  const Moments total{static_cast<float>(count), KeptOf([&](int j) { return moments[j].shift; }),
                      KeptOf([&](int j) { return SumInQuad(moments[j].sum); }),
                      KeptOf([&](int j) { return SumInQuad(moments[j].squares); })};
  if (keeps)
    static_cast<Moments*>(b.workspace.data)[int64_t{part} * channels + kept_channel] = total;
}

BN_KERNEL(kTotalThreads)
void MergeMaximumMoments(BN_PARAMETER Parameters p) {
  const Buffers& b = p.buffers;
  const auto rows = static_cast<float>(p.problem.clouds * p.problem.points);
  ForEachTotal<Moments>(b.workspace, p.parts, p.problem.channels, [&](int channel, Moments total) {
    const float mean = b.scale[channel] < 0 ? -total.Mean() : total.Mean();
    StoreMoments(b, channel, mean, total.Variance(), rows);
  });
}

Kernel PeaksKernel(DataType type, int depth) {
  return WithType(type, [&](auto element) -> Kernel {
    using Type = decltype(element);
    return depth == kMostInputs ? MaximumPeaks<Type, kMostInputs> : MaximumPeaks<Type, DepthFor(1)>;
  });
}

}  // namespace

void LoadPeakKernels() {
  OncePerDevice([](const DeviceLimits& device) {
    for (const DataType type : {DataType::kFloat16, DataType::kBFloat16, DataType::kFloat32}) {
      for (const int depth : {DepthFor(1), kMostInputs})
        LoadKernel(PeaksKernel(type, depth), device);
    }
    LoadKernel(MergeMaximumMoments, device);
  });
}

void FindPeaks(const Problem& problem, const Buffers& buffers, void* stream) {
  LoadPeakKernels();
  const int depth = DepthFor(problem.inputs);
  const int slices = CeilDiv(problem.channels, kThreads);
  int parts = std::clamp(CurrentDevice().multiprocessors * kResident / slices, 1, problem.tiles());
  if (buffers.mean)
    parts = PartsThatFit(parts, buffers.workspace, problem.channels * sizeof(Moments));
  const Parameters p{problem, buffers, Divisor(problem.cloud_tiles()), slices, parts};
  const int bytes = 2 * kTilePoints * PitchOf(depth * BytesOf(problem.type) / kPacketBytes);
  Launch(PeaksKernel(problem.type, depth), p, {slices * parts, kThreads, bytes}, stream);
  if (!buffers.mean) return;
  Launch(MergeMaximumMoments, p, GridForTotals<Moments>(parts, problem.channels), stream);
}

}  // namespace bn::cuda::maximum
