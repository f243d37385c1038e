// What the kernels that use the tensor cores share. Float32 is multiplied as TensorFloat-32.
//
// A product's result has 16 rows and 8 columns. The four threads of a *quad* hold two of its rows,
// 8 apart, and each of them two neighbouring columns.
#pragma once

#include "cuda/common/packet.cuh"

namespace bn::cuda {

BN_DEVICE int LaneIndex() { return ThreadIndex() & (kWarpThreads - 1); }
BN_DEVICE int WarpIndex() { return static_cast<uint32_t>(ThreadIndex()) / kWarpThreads; }

template <typename Value>
BN_DEVICE Value& SharedAt(int offset) {
  return *reinterpret_cast<Value*>(SharedMemory() + offset);
}

// Where rows are an odd number of packets apart, placing neighbouring quads four rows apart keeps
// their packets in different banks.
BN_DEVICE int RowOfQuad(int quad) { return quad >> 1 | (quad & 1) << 2; }

// Over the threads of a warp that have the same columns.
BN_DEVICE float SumOverQuads(float value) { return SumOverWarp<4>(value); }

template <typename Type>
inline constexpr int kBytesOf = sizeof(typename Type::Bits);

template <typename Type>
BN_DEVICE Packet Factors(Packet packet) {
  for (uint32_t& word : packet.words) word = Type::Factor(word);
  return packet;
}

// For a product that sums over the rows of both its factors, as a weight's gradient does. A *strip*
// of the left one has 16 columns, and a *panel* of the right one 32. Each is read from shared
// memory, `kRows` at a time, where its rows are an odd number of packets apart.
template <typename Type>
struct Transposed {
  static constexpr bool kIsHalf = kBytesOf<Type> == 2;
  static constexpr int kRows = kIsHalf ? 16 : 8;

  struct Strip {
    uint32_t words[4];
  };
  struct Panel {
    uint32_t words[2][4];
  };

  // Where the thread reads, from the start of the first row.
  static BN_DEVICE int InStrip(int pitch) {
    const int lane = LaneIndex();
    return kIsHalf ? (lane % 8 + lane / 16 * 8) * pitch + (lane & 8) * 2
                   : lane % 4 * 2 * pitch + lane / 4 * 8;
  }
  static BN_DEVICE int InPanel(int pitch) {
    const int lane = LaneIndex();
    return kIsHalf ? lane % 16 * pitch + lane / 16 * kPacketBytes
                   : lane % 4 * 2 * pitch + lane / 4 * kPacketBytes;
  }

  static BN_DEVICE Strip LoadStrip(int offset, int pitch) {
    Strip strip;
    if constexpr (kIsHalf) {
      LoadMatrices<true>(&SharedAt<char>(offset), strip.words);
    } else {
      struct alignas(8) Two {
        uint32_t words[2];
      };
      const Two upper = SharedAt<Two>(offset), lower = SharedAt<Two>(offset + pitch);
      strip = {{upper.words[0], upper.words[1], lower.words[0], lower.words[1]}};
    }
    return strip;
  }

  static BN_DEVICE Panel LoadPanel(int offset, int pitch) {
    Panel panel;
    Unrolled<2>([&](int half) {
      if constexpr (kIsHalf) {
        LoadMatrices<true>(&SharedAt<char>(offset + half * 2 * kPacketBytes), panel.words[half]);
      } else {
        const Packet row = SharedAt<Packet>(offset + half * pitch);
        Unrolled<4>([&](int j) { panel.words[j / 2][j % 2 * 2 + half] = row.words[j]; });
      }
    });
    return panel;
  }

  static BN_DEVICE void MultiplyAdd(const Strip& strip, const Panel& panel, float (&sums)[4][4]) {
    Unrolled<4>([&](int j) {
      const uint32_t* right = &panel.words[j / 2][j % 2 * 2];
      Type::MultiplyAdd(strip.words, right[0], right[1], sums[j]);
    });
  }

  // The column of the strip that belongs to the thread's upper or lower row of the result.
  static BN_DEVICE int ColumnOfStrip(int half) {
    return kIsHalf ? LaneIndex() / 4 + 8 * half : LaneIndex() / 4 * 2 + half;
  }

  // Calls `visit(half, panel_column, first, second)` for the thread's sums, two neighbours along
  // the panel at a time.
  template <typename Visit>
  static BN_DEVICE void ForEachPair(const float (&sums)[4][4], Visit visit) {
    const int member = LaneIndex() % 4;
    Unrolled<8>([&](int index) {
      const int half = index / 4, j = index % 4;
      if constexpr (kIsHalf) {
        visit(half, 8 * j + 2 * member, sums[j][2 * half], sums[j][2 * half + 1]);
      } else {
        const int i = 2 * half + j / 2;
        visit(half, 8 * member + 2 * j, sums[j % 2 * 2][i], sums[j % 2 * 2 + 1][i]);
      }
    });
  }
};

template <typename Value>
struct alignas(2 * sizeof(Value)) Pair {
  Value first;
  Value second;
};

}  // namespace bn::cuda
