// The weights' gradient sums over pixels. A step's taps are a strip, which each thread gathers from
// the windows, and dy is read in panels. A *team* of warps holds all of the gradient, two strips by
// two panels each, and the teams take a tile's octets in turn.
#include <algorithm>

#include "cuda/common/once.h"
#include "cuda/common/totals.cuh"
#include "cuda/stem/tile.cuh"
#include "error.h"

namespace bn::cuda::stem {
namespace {

constexpr int kMostWarps = 16;
// Small blocks overlap their fetching with each other's products best.
constexpr int kLeastWarps = 4;
constexpr int kStrips = 2;
constexpr int kPanelChannels = 32;

struct Teams : Parameters {
  int strip_warps;
  int team_warps;
  int teams;
  Divisor packets;  // Of a pixel of dy, up to whole panels: a power of two, of at most a warp.
  int pitch;
};

template <typename Type>
BN_DEVICE void FetchCotangent(const Teams& p, const Corner& corner) {
  const Problem& problem = p.problem;
  const int width = p.tiling.row_octets.value() * kOctet, bytes = problem.channels * kBytesOf<Type>;
  const int first = p.packets.Quotient(ThreadIndex()), step = p.packets.Quotient(BlockThreads());
  const int byte = p.packets.Remainder(ThreadIndex()) * kPacketBytes;
  const int columns = byte < bytes ? problem.columns.outputs - corner.column : 0;
#pragma unroll 1
  for (int row = 0; row < p.tiling.rows && corner.row + row < problem.rows.outputs; ++row) {
    const int start =
        (corner.image * problem.rows.outputs + corner.row + row) * problem.columns.outputs +
        corner.column;
#pragma unroll 1
    for (int column = first; column < width; column += step) {
      StartPacketCopyOrZeros(&SharedAt<char>((row * width + column) * p.pitch + byte),
                             static_cast<const char*>(p.buffers.dy) + byte, start + column, bytes,
                             column < columns);
    }
  }
  CloseCopyBatch();
}

// The thread's part of a strip: two channels of one tap, under two members of each octet. It is
// zero for all but the first `members`, or a pixel that is not finite would meet taps that it must
// not.
template <typename Type>
BN_DEVICE typename Transposed<Type>::Strip GatherStrip(int first, int next, int members) {
  constexpr int kWords = kBytesOf<Type> / 2;
  struct alignas(4 * kWords) Channels {
    uint32_t words[kWords];
  };
  typename Transposed<Type>::Strip strip;
  Unrolled<Transposed<Type>::kRows / kOctet>([&](int j) {
    Channels both[2] = {};
    Unrolled<2>([&](int i) {
      if (j * kOctet + i < members) both[i] = SharedAt<Channels>(first + (j * kOctet + i) * next);
    });
    if constexpr (kWords == 1) {
      strip.words[2 * j] = LowerHalves(both[0].words[0], both[1].words[0]);
      strip.words[2 * j + 1] = UpperHalves(both[0].words[0], both[1].words[0]);
    } else {
      Unrolled<4>([&](int i) { strip.words[i] = both[i / 2].words[i % 2]; });
    }
  });
  return strip;
}

template <typename Type, int kPanels>
BN_KERNEL(kMostWarps* kWarpThreads)
void StemBackward(BN_PARAMETER Teams p) {
  using Factor = Transposed<Type>;
  const Problem& problem = p.problem;
  const int warp = SameInWarp(WarpIndex()), team = warp / p.team_warps;
  const int first_tap = warp % p.strip_warps * kStrips * kStepTaps + LaneIndex() / 8;
  const int first_channel = warp % p.team_warps / p.strip_warps * kPanels * kPanelChannels;
  const int panels = Factor::InPanel(p.pitch) + first_channel * kBytesOf<Type>;
  const int member = LaneIndex() % 4 * 2, next = problem.columns.stride * sizeof(Pixel<Type>);
  // Taps past the last read the first, and their sums are dropped.
  int taps[kStrips];
  Unrolled<kStrips>([&](int i) {
    const int tap = BytesToTap<Type>(p, first_tap + i * kStepTaps);
    taps[i] = KeptInRegister(p.tiling.pixels + (tap < 0 ? 0 : tap) + member * next +
                             LaneIndex() / 4 % 2 * sizeof(Pixel<Type>) / 2);
  });

  float totals[kStrips][kPanels][4][4] = {};
#pragma unroll 1
  for (int tile = BlockIndex(); tile < p.tiling.tiles; tile += p.tiling.blocks) {
    const Corner corner(p.tiling, tile);
    FetchCotangent<Type>(p, corner);
    SharePixels<Type>(p, corner);
    AwaitCopies<0>();
    SyncBlock();
    const int width = p.tiling.row_octets.value() * kOctet,
              columns = problem.columns.outputs - corner.column;
    const int rows = problem.rows.outputs - corner.row,
              row_bytes = problem.rows.stride * p.tiling.input_columns * sizeof(Pixel<Type>);
    const auto multiply = [&](int row, int column, int members) BN_INLINE {
      typename Factor::Strip strips[kStrips];
      Unrolled<kStrips>([&](int i) {
        strips[i] = GatherStrip<Type>(taps[i] + row * row_bytes + column * next, next, members);
      });
      Unrolled<kPanels>([&](int j) {
        const int offset =
            panels + (row * width + column) * p.pitch + j * kPanelChannels * kBytesOf<Type>;
        auto panel = Factor::LoadPanel(offset, p.pitch);
        Unrolled<8>(
            [&](int i) { panel.words[i / 4][i % 4] = Type::Factor(panel.words[i / 4][i % 4]); });
        Unrolled<kStrips>([&](int i) { Factor::MultiplyAdd(strips[i], panel, totals[i][j]); });
      });
    };
    const int step = p.teams * Factor::kRows,
              whole = columns < width ? columns - Factor::kRows + 1 : width;
#pragma unroll 1
    for (int row = 0, column = team * Factor::kRows; row < p.tiling.rows && row < rows;
         ++row, column -= width) {
#pragma unroll 2
      for (; column < whole; column += step) multiply(row, column, Factor::kRows);
#pragma unroll 1
      for (; column < width; column += step) multiply(row, column, columns - column - member);
    }
    SyncBlock();
  }

  // The teams add their sums to the block's part in turn.
  float* const part =
      static_cast<float*>(p.buffers.workspace.data) + BlockIndex() * problem.weights();
#pragma unroll 1
  for (int turn = 0; turn < p.teams; ++turn) {
    SyncBlock();
    if (turn != team) continue;
    float* const table = &SharedAt<float>(0);
    Unrolled<kStrips * kPanels>([&](int index) {
      const int i = index / kPanels, j = index % kPanels;
      Factor::ForEachPair(totals[i][j], [&](int half, int in_panel, float a, float b) {
        const int input = LaneIndex() / 4 % 2 * 2 + half;
        const int channel = first_channel + j * kPanelChannels + in_panel;
        if (first_tap + i * kStepTaps >= problem.taps() || input >= problem.inputs ||
            channel >= problem.channels)
          return;
        const int entry =
            ((first_tap + i * kStepTaps) * problem.inputs + input) * problem.channels + channel;
        const Pair<float> before =
            turn ? *reinterpret_cast<Pair<float>*>(table + entry) : Pair<float>{};
        *reinterpret_cast<Pair<float>*>((turn == p.teams - 1 ? part : table) + entry) = {
            before.first + a, before.second + b};
      });
    });
  }
}

BN_KERNEL(kTotalThreads) void StemSums(BN_PARAMETER Teams p) {
  ForEachTotal<Four>(
      p.buffers.workspace, p.tiling.blocks, p.problem.weights() / 4,
      [&](int entry, Four total) { reinterpret_cast<Four*>(p.buffers.dweights)[entry] = total; });
}

auto KernelFor(DataType type, int panels) {
  return WithType(type, [&](auto element) -> void (*)(Teams) {
    using Type = decltype(element);
    return panels == 1 ? StemBackward<Type, 1> : StemBackward<Type, 2>;
  });
}

}  // namespace

void LoadBackwardKernels() {
  OncePerDevice([](const DeviceLimits& device) {
    for (const DataType type : {DataType::kFloat16, DataType::kBFloat16, DataType::kFloat32}) {
      for (const int panels : {1, 2}) LoadKernel(KernelFor(type, panels), device);
    }
    LoadKernel(StemSums, device);
  });
}

void Backward(const Problem& problem, const Buffers& buffers, void* stream) {
  LoadBackwardKernels();
  const int panels = problem.channels > kPanelChannels ? 2 : 1;
  const int panel_warps = CeilDiv(problem.channels, panels * kPanelChannels);
  const int bytes = panel_warps * panels * kPanelChannels * BytesOf(problem.type);
  Teams p{{problem, buffers, {}}, CeilDiv(problem.taps(), kStrips * kStepTaps)};
  p.team_warps = p.strip_warps * panel_warps;
  p.teams = std::max(1, kLeastWarps / p.team_warps);
  p.packets = Divisor(bytes / kPacketBytes);
  p.pitch = bytes + kPacketBytes;
  const int warps = p.teams * p.team_warps, part_bytes = problem.weights() * sizeof(float);
  const int64_t parts = buffers.workspace.bytes / part_bytes;
  if (parts == 0) throw InvalidArgument("the workspace must hold the weights' gradient");
  // Few blocks need no small tiles to share.
  DeviceLimits device = CurrentDevice();
  device.multiprocessors = std::min<int64_t>(device.multiprocessors, parts);
  p.tiling = TilingFor(problem, device, 0, kOctet * p.pitch, kMostWarps / warps);
  p.tiling.blocks = std::min<int64_t>(p.tiling.blocks, parts);
  const int shared_bytes = std::max(p.tiling.bytes, p.teams > 1 ? part_bytes : 0);
  Launch(KernelFor(problem.type, panels), p, {p.tiling.blocks, warps * kWarpThreads, shared_bytes},
         stream);
  Launch(StemSums, p, GridForTotals<Four>(p.tiling.blocks, problem.weights() / 4), stream);
}

}  // namespace bn::cuda::stem
