// What both passes do with a tile: find it, stage it, and hand out its strips.
#pragma once

#include "cuda/common/once.h"
#include "cuda/common/store.cuh"
#include "cuda/common/totals.cuh"
#include "cuda/depthwise/plan.h"

namespace bn::cuda::depthwise {

struct Parameters {
  Problem problem;
  Plan cuts;
  Buffers buffers;
};

// What a kernel is compiled for. A line's real size is the problem's, and may be less.
template <int kHeight, int kWidth, int kStep>
struct Window {
  static constexpr int kRows = kHeight;
  static constexpr int kColumns = kWidth;
  static constexpr int kTaps = kRows * kColumns;
  static constexpr bool kIsLine = kRows == 1;
  static constexpr int kStride = kStep;
  static constexpr int kRowStride = kIsLine ? 1 : kStep;
  static constexpr int kChunkBytes = ChunkBytes(kStep);
};

template <typename Visit>
void ForEachWindow(Visit visit) {
  const auto at_stride = [&](auto stride) {
    constexpr int kStride = decltype(stride)::value;
    visit(Window<3, 3, kStride>{});
    visit(Window<5, 5, kStride>{});
    visit(Window<7, 7, kStride>{});
    visit(Window<1, kLongestLine, kStride>{});
  };
  at_stride(std::integral_constant<int, 1>{});
  at_stride(std::integral_constant<int, 2>{});
}

using Kernel = void (*)(Parameters);

// `kernel_of(type, window)` names a kernel.
template <typename KernelOf>
void LoadEach(KernelOf kernel_of, const DeviceLimits& device) {
  for (const DataType type : {DataType::kFloat16, DataType::kBFloat16, DataType::kFloat32}) {
    ForEachWindow([&](auto window) {
      LoadKernel(WithType(type, [&](auto element) { return kernel_of(element, window); }), device);
    });
  }
}

template <typename KernelOf>
void LaunchFor(KernelOf kernel_of, const Parameters& p, void* stream) {
  ForEachWindow([&](auto window) {
    if (window.kRows != p.problem.rows.size || window.kStride != p.problem.columns.stride) return;
    Launch(WithType(p.problem.type, [&](auto element) { return kernel_of(element, window); }), p,
           p.cuts.grid(), stream);
  });
}

template <typename Type>
inline constexpr int kWordLanes = kLanesOf<Type> / 4;

// One float for each channel of a word.
template <typename Type>
struct alignas(4 * kWordLanes<Type>) Word {
  float lanes[kWordLanes<Type>];

  static BN_DEVICE Word At(const char* bits) {
    Word word;
    Type::Widen(*reinterpret_cast<const uint32_t*>(bits), word.lanes);
    return word;
  }
};

// A thread's word in each column of a strip. Four of them pass for a packet's lanes.
template <typename Type>
struct Strip {
  static constexpr int kPackets = kStrip / 4;
  Lanes<Type> packets[kPackets];

  BN_DEVICE float* operator[](int column) {
    return &packets[column / 4][column % 4 * kWordLanes<Type>];
  }
};

// `body(column, lane)` for each value of a strip.
template <typename Type, typename Body>
BN_DEVICE void ForEachInStrip(Body body) {
  Unrolled<kStrip * kWordLanes<Type>>(
      [&](int i) BN_INLINE { body(i / kWordLanes<Type>, i % kWordLanes<Type>); });
}

struct Point {
  int image;
  int row;
  int column;
};

// A tensor's size, of which only the first rows and columns may be `used`.
struct Plane {
  int rows;
  int columns;
  int used_rows;
  int used_columns;
};

BN_DEVICE bool IsWithin(int index, int size) {
  return static_cast<unsigned>(index) < static_cast<unsigned>(size);
}

// A thread's packets of a region: one in every so many rows.
struct Share {
  int offset;  // That of the first, in the region.
  int row;     // From the region's corner, as the tensor counts them.
  int column;
};

template <typename Type, typename Window>
class Block {
 public:
  static constexpr int kLanes = kWordLanes<Type>;
  static constexpr int kElementBytes = sizeof(typename Type::Bits);

  explicit BN_DEVICE Block(const Parameters& p)
      : part(p.cuts.slices.Quotient(BlockIndex())),
        first_channel(p.cuts.slices.Remainder(BlockIndex()) * p.cuts.tiling.slice),
        team(p.cuts.words.Quotient(ThreadIndex())),
        word(KeptInRegister(p.cuts.words.Remainder(ThreadIndex()))),
        packet(KeptInRegister(p.cuts.packets.Remainder(ThreadIndex()))),
        strip(KeptInRegister(p.cuts.down.Quotient(team))),
        p_(p),
        first_strip_(
            KeptInRegister(computes() ? p.cuts.down.Remainder(team) : p.cuts.tiling.rows)) {}

  // The last slice may have fewer.
  BN_DEVICE int channels() const {
    const int left = p_.problem.channels - first_channel;
    return left < p_.cuts.tiling.slice ? left : p_.cuts.tiling.slice;
  }
  BN_DEVICE int channel() const { return first_channel + word * kLanes; }
  BN_DEVICE bool computes() const {
    return team < p_.cuts.teams && channel() < p_.problem.channels;
  }

  // Each word's taps lie together, an odd number apart, which spreads them over the banks.
  BN_DEVICE const Word<Type>* taps() const {
    return reinterpret_cast<const Word<Type>*>(SharedMemory()) + word * (p_.problem.taps() | 1);
  }

  // A table has 16 bytes for each channel, in an order that spreads a lane over the banks.
  template <typename Entry>
  BN_DEVICE Entry& InTable(int table, int channel) const {
    const int index = channel % kLanesOf<Type> * p_.cuts.packets.value() + channel / kLanesOf<Type>;
    return reinterpret_cast<Entry*>(SharedMemory() + table)[index];
  }

  template <typename Entry>
  BN_DEVICE Lanes<Type, Entry> OfPacket(int table) const {
    Lanes<Type, Entry> entries;
    const Entry* first = reinterpret_cast<const Entry*>(SharedMemory() + table) + packet;
    ForEachLane<Type>([&](int lane) { entries[lane] = first[lane * p_.cuts.packets.value()]; });
    return entries;
  }

  // Fills in the taps and the norm.
  BN_DEVICE void Prepare() const {
    const Problem& problem = p_.problem;
    const Plan& cuts = p_.cuts;
    const Buffers& buffers = p_.buffers;
    auto* const table = const_cast<Word<Type>*>(taps());
    constexpr int kAtOnce = 8;
#pragma unroll 1
    for (int first = team; computes() && first < problem.taps(); first += kAtOnce * cuts.teams) {
      const auto load = [&](const float* row) {
        return *reinterpret_cast<const Word<Type>*>(row + channel());
      };
      const auto for_each_tap = [&](auto body) BN_INLINE {
        Unrolled<kAtOnce>([&](int i) {
          if (first + i * cuts.teams < problem.taps()) body(i, first + i * cuts.teams);
        });
      };
      Word<Type> values[kAtOnce] = {};
      for_each_tap(
          [&](int i, int tap) { values[i] = load(buffers.taps + tap * problem.channels); });
      const Word<Type> gain = problem.finishes ? load(buffers.gain) : Word<Type>{};
      for_each_tap([&](int i, int tap) {
        Unrolled<kLanes>([&](int lane) {
          const float value = Rounded<Type>(values[i].lanes[lane]);
          table[tap].lanes[lane] = problem.finishes ? value * gain.lanes[lane] : value;
        });
      });
    }
    for (int i = ThreadIndex(); problem.normalises && i < channels(); i += BlockThreads()) {
      const int c = first_channel + i;
      const float gain = buffers.scale[c] * InverseDeviation(buffers.var[c], problem.epsilon);
      InTable<Affine>(cuts.affines, i) = {buffers.mean[c], gain, buffers.bias[c]};
    }
  }

  // A tile's first result, before any shift into the padding.
  BN_DEVICE Point Corner(int tile) const {
    const Plan& cuts = p_.cuts;
    const auto along = [](const Cut& cut, int index) {
      return cut.phases.Quotient(index) * cut.extent * cut.phases.value() +
             cut.phases.Remainder(index);
    };
    const int band = cuts.columns.tiles.Quotient(tile);
    return {cuts.rows.tiles.Quotient(band), along(cuts.rows, cuts.rows.tiles.Remainder(band)),
            along(cuts.columns, cuts.columns.tiles.Remainder(tile))};
  }

  // Calls `fetch(tile, stage)`, `arrive` and `compute` for each of the block's tiles. A thread may
  // change in `arrive` what it has fetched itself. `prepare()` overlaps the first fetch.
  template <typename Prepare, typename Fetch, typename Arrive, typename Compute>
  BN_DEVICE void Run(Prepare prepare, Fetch fetch, Arrive arrive, Compute compute) const {
    const Plan& cuts = p_.cuts;
    const bool overlaps = cuts.tiling.stages == 2;
    const auto stage = [&](int turn) {
      return SharedMemory() + cuts.first_stage + (overlaps ? turn & 1 : 0) * cuts.stage_bytes;
    };
    Point next{};
    const auto start = [&](int tile, int turn) BN_INLINE {
      next = Corner(tile);
      if (tile < cuts.tiles) fetch(next, stage(turn));
      CloseCopyBatch();
    };
    start(part, 0);
    prepare();
    SyncBlock();
    for (int tile = part, turn = 0; tile < cuts.tiles; tile += cuts.parts, ++turn) {
      const Point corner = next;
      AwaitCopies<0>();
      arrive(corner, stage(turn));
      SyncBlock();
      if (overlaps) start(tile + cuts.parts, turn + 1);
      compute(corner, stage(turn));
      if (overlaps) continue;
      SyncBlock();
      start(tile + cuts.parts, turn + 1);
    }
    SyncBlock();
  }

  BN_DEVICE Share ShareOf(const Region& region) const {
    const int pixel = p_.cuts.packets.Quotient(ThreadIndex());
    const int row = region.columns.Quotient(pixel);
    const int column = region.columns.Remainder(pixel);
    const bool has_any = row < region.down && packet * kLanesOf<Type> < channels();
    return {
        KeptInRegister(has_any ? Offset(region, row, column, packet * kPacketBytes) : region.bytes),
        KeptInRegister(row * p_.problem.rows.dilation),
        KeptInRegister(column * p_.problem.columns.dilation)};
  }

  // Calls `body(offset, row, inside)` for a share of the region that starts at `origin`: where each
  // packet is in the region, its row in the tensor, and whether the tensor has it.
  template <typename Body>
  BN_DEVICE void ForEachPacket(const Region& region, const Share& share, const Point& origin,
                               const Plane& plane, Body body) const {
    const int rows =
        IsWithin(origin.column + share.column, plane.used_columns) ? plane.used_rows : 0;
    const int end = region.rows * region.row_bytes;
    const int step = region.down * region.row_bytes;
    const int row_step = region.down * p_.problem.rows.dilation;
#pragma unroll 1
    for (int offset = share.offset, row = origin.row + share.row; offset < end;
         offset += step, row += row_step) {
      body(offset, row, IsWithin(row, rows));
    }
  }

  // Starts to copy a share of a tensor to `target`, with zeros for what lies outside.
  BN_DEVICE void Fetch(const Region& region, const Share& share, const Point& origin,
                       const Plane& plane, const void* tensor, char* target) const {
    const char* const top = static_cast<const char*>(tensor) +
                            ByteOf(plane, {origin.image, 0, origin.column + share.column},
                                   first_channel + packet * kLanesOf<Type>);
    const int row_bytes = plane.columns * p_.problem.channels * kElementBytes;
    ForEachPacket(region, share, origin, plane, [&](int offset, int row, bool inside) BN_INLINE {
      StartPacketCopyOrZeros(target + offset, top, row, row_bytes, inside);
    });
  }

  // Calls `body(row)` for the rows of strips in which this thread computes its `strip`.
  template <typename Body>
  BN_DEVICE void ForEachStrip(Body body) const {
#pragma unroll 1
    for (int row = first_strip_; row < p_.cuts.tiling.rows; row += p_.cuts.tiling.down) body(row);
  }

  // This thread's word of a pixel, in a region and in a tensor.
  BN_DEVICE int InRegion(const Region& region, int row, int column) const {
    return Offset(region, row, column, 4 * word);
  }
  BN_DEVICE char* InTensor(void* tensor, const Plane& plane, const Point& at) const {
    return static_cast<char*>(tensor) + ByteOf(plane, at, channel());
  }

  // Stores `word(column)` for the columns of a strip that are `inside`.
  template <typename WordOf>
  BN_DEVICE void Store(char* target, uint32_t inside, WordOf word) const {
    const uint32_t step = p_.problem.columns.dilation * p_.problem.channels * kElementBytes;
    Unrolled<kStrip>([&](int column) {
      StoreWord(target, column, step, word(column), HasLane(inside, column));
    });
  }

  // A bit for each column of a strip that lies inside a tensor.
  BN_DEVICE uint32_t Inside(int first, int size) const {
    const Divisor& dilation = p_.cuts.columns.phases;
    const int count = first < size ? dilation.Quotient(size - first - 1) + 1 : 0;
    // Only a stride moves a strip into the padding, by one.
    return ((1u << (count < kStrip ? count : kStrip)) - 1) & (first < 0 ? ~1u : ~0u);
  }

  const int part;
  const int first_channel;
  const int team;
  const int word;
  const int packet;
  const int strip;

 private:
  static BN_DEVICE int Offset(const Region& region, int row, int column, unsigned byte) {
    constexpr int kChunkBytes = Window::kChunkBytes;
    return row * region.row_bytes + column * kChunkBytes + byte / kChunkBytes * region.chunk_bytes +
           byte % kChunkBytes;
  }

  BN_DEVICE int64_t ByteOf(const Plane& plane, const Point& at, int channel) const {
    const int pixel = (at.image * plane.rows + at.row) * plane.columns + at.column;
    return int64_t{pixel} * (p_.problem.channels * kElementBytes) + channel * kElementBytes;
  }

  const Parameters& p_;
  const int first_strip_;
};

}  // namespace bn::cuda::depthwise
