// The weights are the product's left factor, in *bands* of 16 channels, and an octet its right one.
// Each thread of a quad reads one of a step's taps.
#include "cuda/common/once.h"
#include "cuda/stem/tile.cuh"

namespace bn::cuda::stem {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpThreads;
constexpr int kResident = 2;
constexpr int kBandChannels = 16;
// A warp holds this many results of one band and one octet.
constexpr int kResults = 16;

// A table of the taps comes first in shared memory.
constexpr int kWeights = kMostTaps * sizeof(int);

BN_HOST_DEVICE int Groups(const Problem& problem, int bands) {
  return CeilDiv(problem.channels, bands * kBandChannels);
}

// In the order in which threads read them. Each thread's results are then neighbouring channels.
template <typename Type, int kBands>
BN_DEVICE void ShareWeights(const Parameters& p) {
  constexpr int kParts = Pixel<Type>::kWords / 2;
  const Problem& problem = p.problem;
  const int lane = LaneIndex();
#pragma unroll 2
  for (int entry = WarpIndex(); entry < Groups(problem, kBands) * p.tiling.steps * kBands;
       entry += kWarps) {
    const int band = entry % kBands, group = entry / kBands / p.tiling.steps;
    const int tap = (entry / kBands - group * p.tiling.steps) * kStepTaps + lane % 4;
    const int channel = (group * kBandChannels + lane / 4 * 2) * kBands + 2 * band;
    float values[2][kMostInputs] = {};
    Unrolled<2 * kMostInputs>([&](int i) {
      if (tap >= problem.taps() || i / 2 >= problem.inputs || channel >= problem.channels) return;
      values[i % 2][i / 2] =
          p.buffers.weights[(tap * problem.inputs + i / 2) * problem.channels + channel + i % 2];
    });
    const auto upper = Pixel<Type>::Of(values[0]), lower = Pixel<Type>::Of(values[1]);
    Unrolled<kParts>([&](int part) {
      const int i = 2 * part;
      SharedAt<Packet>(kWeights +
                       ((entry * kParts + part) * kWarpThreads + lane) * kPacketBytes) = {
          {upper.words[i], lower.words[i], upper.words[i + 1], lower.words[i + 1]}};
    });
  }
  if (ThreadIndex() < kMostTaps)
    (&SharedAt<int>(0))[ThreadIndex()] = BytesToTap<Type>(p, ThreadIndex());
}

// One group of channels, for a tile's octets from the `first` on.
template <typename Type, int kBands>
BN_DEVICE void WriteOctets(const Parameters& p, const Corner& corner, int group, int first) {
  constexpr int kOctets = kResults / kBands, kParts = Pixel<Type>::kWords / 2;
  const Tiling& tiling = p.tiling;
  const int lane = LaneIndex();
  int windows[kOctets];
  Unrolled<kOctets>(
      [&](int j) { windows[j] = Octet(tiling, first + j).Window<Type>(p, lane / 4); });

  float sums[kOctets][kBands][4] = {};
  const Packet* weights =
      &SharedAt<Packet>(kWeights) + group * tiling.steps * kBands * kParts * kWarpThreads + lane;
  const int* tap = &SharedAt<int>(0) + lane % 4;
  const auto step = [&](bool is_whole) BN_INLINE {
    Pixel<Type> pixels[kOctets] = {};
    Unrolled<kOctets>([&](int j) {
      if (is_whole || *tap >= 0) pixels[j] = SharedAt<Pixel<Type>>(windows[j] + *tap);
    });
    Unrolled<kBands * kParts>([&](int i) {
      const Packet left = weights[i * kWarpThreads];
      Unrolled<kOctets>([&](int j) {
        const uint32_t* right = &pixels[j].words[i % kParts * 2];
        Type::MultiplyAdd(left.words, right[0], right[1], sums[j][i / kParts]);
      });
    });
    tap += kStepTaps;
    weights += kBands * kParts * kWarpThreads;
  };
#pragma unroll 2
  for (int left = tiling.steps; left > 1; --left) step(true);
  step(false);

  constexpr int kWords = kBands * kBytesOf<Type> / 2;
  struct alignas(kWords < 4 ? 4 * kWords : kPacketBytes) Words {
    uint32_t words[kWords];
  };
  const int channel = (group * kBandChannels + lane / 4 * 2) * kBands;
  Unrolled<kOctets>([&](int j) {
    const Octet octet(tiling, first + j);
    const int members = channel < p.problem.channels ? octet.Members(p.problem, corner) : 0;
    const int64_t pixel = octet.FirstOfResult(p.problem, corner) + lane % 4 * 2;
    Unrolled<2>([&](int i) {
      float values[2 * kBands];
      Unrolled<2 * kBands>([&](int c) { values[c] = sums[j][c / 2][c % 2 * 2 + i]; });
      Words words;
      Unrolled<kWords>(
          [&](int w) { words.words[w] = Type::Narrow(&values[w * 2 * kBands / kWords]); });
      auto* const y = static_cast<typename Type::Bits*>(p.buffers.y);
      if (lane % 4 * 2 + i < members)
        *reinterpret_cast<Words*>(y + (pixel + i) * p.problem.channels + channel) = words;
    });
  });
}

template <typename Type, int kBands>
BN_CROWDED_KERNEL(kThreads, kResident)
void StemForward(BN_PARAMETER Parameters p) {
  constexpr int kOctets = kResults / kBands;
  const Tiling& tiling = p.tiling;
  const int warp = SameInWarp(WarpIndex());
  ShareWeights<Type, kBands>(p);
#pragma unroll 1
  for (int tile = BlockIndex(); tile < tiling.tiles; tile += tiling.blocks) {
    const Corner corner(tiling, tile);
    SharePixels<Type>(p, corner);
    SyncBlock();
#pragma unroll 1
    for (int first = warp * kOctets; first < tiling.octets; first += kWarps * kOctets) {
#pragma unroll 1
      for (int group = 0; group < Groups(p.problem, kBands); ++group) {
        WriteOctets<Type, kBands>(p, corner, group, first);
      }
    }
    SyncBlock();
  }
}

auto KernelFor(DataType type, int bands) {
  return WithType(type, [&](auto element) -> void (*)(Parameters) {
    using Type = decltype(element);
    return bands == 2 ? StemForward<Type, 2> : StemForward<Type, 4>;
  });
}

}  // namespace

void LoadForwardKernels() {
  OncePerDevice([](const DeviceLimits& device) {
    for (const DataType type : {DataType::kFloat16, DataType::kBFloat16, DataType::kFloat32}) {
      for (const int bands : {2, 4}) LoadKernel(KernelFor(type, bands), device);
    }
  });
}

void Forward(const Problem& problem, const Buffers& buffers, void* stream) {
  LoadForwardKernels();
  const int bands = problem.channels > 2 * kBandChannels ? 4 : 2;
  const int weights = RoundUp(problem.taps(), kStepTaps) * kMostInputs * Groups(problem, bands) *
                      bands * kBandChannels;
  const Tiling tiling =
      TilingFor(problem, CurrentDevice(), kWeights + weights * BytesOf(problem.type), 0, kResident);
  Launch(KernelFor(problem.type, bands), Parameters{problem, buffers, tiling},
         {tiling.blocks, kThreads, tiling.bytes}, stream);
}

}  // namespace bn::cuda::stem
