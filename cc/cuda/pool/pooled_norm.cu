// A thread keeps one packet of channels, and takes one window, or one tile of x, after another.
// Neighbouring windows overlap, and find each other's loads in the caches.
#include <algorithm>

#include "cuda/common/once.h"
#include "cuda/common/store.cuh"
#include "cuda/pool/pooled_norm.h"

namespace bn::cuda::pool {
namespace {

constexpr int kThreads = 256;
constexpr int kBlocksPerMultiprocessor = 2;
// Enough for the last wave of blocks to be short, and few enough to amortise each one's set-up.
constexpr int kWaves = 4;
// A tile is kStride by kStride, and these many windows overlap it along each axis.
constexpr int kOverlap = CeilDiv(kLargestWindow, kStride);

// The places are the windows or the tiles, in an array [images, rows, columns].
struct Parameters {
  Problem problem;
  Buffers buffers;
  Divisor packets;  // In a pixel.
  Divisor rows;
  Divisor columns;
  int places;
  int blocks;
};

struct Place {
  int image;
  int row;
  int column;

  // The first element of the pixel at these coordinates, in a tensor of this height and width.
  BN_DEVICE int64_t Element(int at_row, int at_column, int height, int width, int channels) const {
    return int64_t{(image * height + at_row) * width + at_column} * channels;
  }
};

BN_DEVICE bool IsWithin(int index, int length) { return index >= 0 && index < length; }

BN_DEVICE uint32_t SelectBits(uint32_t mask, uint32_t set, uint32_t clear) {
  return (mask & set) | (~mask & clear);
}

// Of a window or a tile.
BN_DEVICE int Start(const Axis& axis, int index) { return index * kStride - axis.padding; }

// Moves an offset that lies past a window, or in its padding, onto an element. Meeting that element
// twice changes nothing.
BN_DEVICE int Nearest(const Axis& axis, int window, int offset) {
  const int start = Start(axis, window);
  const int end = axis.length - start < axis.size ? axis.length - start : axis.size;
  return offset < -start ? -start : offset < end ? offset : end - 1;
}

template <typename Type>
class Worker {
 public:
  BN_DEVICE explicit Worker(const Parameters& p)
      : p_(p), channel_(p.packets.Remainder(ThreadIndex()) * kLanesOf<Type>) {
    ForEachLane<Type>([&](int lane) {
      const int own = channel_ + lane;
      affine_[lane] = {p.buffers.mean[own], p.buffers.scale[own] * InverseDeviationOf(lane),
                       p.buffers.bias[own]};
      constexpr int kLaneBits = 8 * sizeof(typename Type::Bits);
      const int word = lane * kLaneBits / 32;
      const int shift = lane * kLaneBits % 32;
      if (affine_[lane].gain < 0) flips_.words[word] |= 1u << (kLaneBits - 1) << shift;
      if (affine_[lane].gain != 0) has_gain_.words[word] |= ~0u >> (32 - kLaneBits) << shift;
    });
  }

  BN_DEVICE int channel() const { return channel_; }
  BN_DEVICE LoadSide<Type, OrderedActivations> norm() const {
    return {Epilogue{p_.problem.activation.index}, p_.problem.activation.parameter, affine_};
  }
  BN_DEVICE float InverseDeviationOf(int lane) const {
    return InverseDeviation(p_.buffers.var[channel_ + lane], p_.problem.epsilon);
  }

  template <bool kFromTheEnd, typename Visit>
  BN_DEVICE void ForEachPlace(Visit visit) const {
    const int per_block = p_.packets.Quotient(kThreads);
    const int own = p_.packets.Quotient(ThreadIndex());
    if (own >= per_block) return;
#pragma unroll 1
    for (int turn = BlockIndex() * per_block + own; turn < p_.places;
         turn += p_.blocks * per_block) {
      const int index = kFromTheEnd ? p_.places - 1 - turn : turn;
      const int line = p_.columns.Quotient(index);
      visit(Place{p_.rows.Quotient(line), p_.rows.Remainder(line), p_.columns.Remainder(index)});
    }
  }

  BN_DEVICE int64_t InX(const Place& place, int row, int column) const {
    const Problem& q = p_.problem;
    return place.Element(row, column, q.rows.length, q.columns.length, q.channels) + channel_;
  }
  BN_DEVICE int64_t InY(const Place& place, int row, int column) const {
    const Problem& q = p_.problem;
    return place.Element(row, column, q.rows.windows, q.columns.windows, q.channels) + channel_;
  }

  // These give zeros unless `enabled`.
  BN_DEVICE Packet LoadX(int64_t element, bool enabled) const {
    return Load(static_cast<const typename Type::Bits*>(p_.buffers.x) + element, enabled);
  }
  template <bool kWide>
  BN_DEVICE Lanes<Type> LoadDy(int64_t element, bool enabled) const {
    using Bits = std::conditional_t<kWide, float, typename Type::Bits>;
    const Bits* dy = static_cast<const Bits*>(p_.buffers.dy) + element;
    const Packet low = Load(dy, enabled);
    const Packet high = kWide ? Load(dy + 4, enabled) : low;
    return Widen<Type>(kWide, &low, &high);
  }

  // The first x of the window that gives the largest y. Each lane of `number` gets its place in the
  // window. Comparing whole words keeps half precision from being bound by arithmetic.
  BN_DEVICE Lanes<Type> Winner(const Place& window, Packet& number) const {
    constexpr int kCandidates = kLargestWindow * kLargestWindow;
    Packet x[kCandidates];
    uint32_t numbers[kCandidates];
    Unrolled<kCandidates>([&](int i) {
      const int row = Nearest(p_.problem.rows, window.row, i / kLargestWindow);
      const int column = Nearest(p_.problem.columns, window.column, i % kLargestWindow);
      x[i] = LoadX(InX(window, Start(p_.problem.rows, window.row) + row,
                       Start(p_.problem.columns, window.column) + column),
                   true);
      numbers[i] = (row * kLargestWindow + column) * 0x10001u;
    });
    // A NaN or an infinity needs no care here: it spoils its channel through the statistics.
    Packet winner;
    Unrolled<4>([&](int word) {
      const uint32_t flip = flips_.words[word];
      const uint32_t has_gain = has_gain_.words[word];
      uint32_t best = (x[0].words[word] ^ flip) & has_gain;
      number.words[word] = numbers[0];
      Unrolled<kCandidates - 1>([&](int i) {
        const uint32_t key = (x[i + 1].words[word] ^ flip) & has_gain;
        const uint32_t wins = Type::Exceeds(key, best);
        best = SelectBits(wins, key, best);
        number.words[word] = SelectBits(wins, numbers[i + 1], number.words[word]);
      });
      winner.words[word] = SelectBits(has_gain, best ^ flip, x[0].words[word]);
    });
    return Widen<Type>(winner);
  }

 private:
  static BN_DEVICE Packet Load(const void* source, bool enabled) {
    Packet packet{};
    LoadConstantPacket(source, packet.words, enabled);
    return packet;
  }

  const Parameters& p_;
  int channel_;
  Lanes<Type, Affine> affine_;
  Packet flips_{};     // The sign bits of the lanes whose gain is negative.
  Packet has_gain_{};  // All bits of those whose gain is not zero. In the others, all values tie.
};

// A byte for each lane.
template <typename Type>
using WinnerWord = std::conditional_t<kLanesOf<Type> == 8, uint64_t, uint32_t>;

template <typename Type, bool kWide>
BN_CROWDED_KERNEL(kThreads, kBlocksPerMultiprocessor)
void PoolNormalise(BN_PARAMETER Parameters p) {
  const Worker<Type> worker(p);
  worker.template ForEachPlace<false>([&](const Place& window) BN_INLINE {
    Packet unused;
    const auto norm = worker.norm();
    const Lanes<Type> y = norm.Activated(norm.Normalised(worker.Winner(window, unused)));
    StoreLanes(p.buffers.y, worker.InY(window, window.row, window.column), kWide, y,
               CachePolicy::Keep(), true);
  });
}

template <typename Type, bool kWide>
BN_CROWDED_KERNEL(kThreads, kBlocksPerMultiprocessor)
void PoolGradientSums(BN_PARAMETER Parameters p) {
  using Sums = cuda::GradientSums;
  const Worker<Type> worker(p);
  Lanes<Type, Sums> sums{};
  worker.template ForEachPlace<false>([&](const Place& window) BN_INLINE {
    const int64_t element = worker.InY(window, window.row, window.column);
    Lanes<Type> dz = worker.template LoadDy<kWide>(element, true);
    Packet number;
    const Lanes<Type> x = worker.Winner(window, number);
    worker.norm().PullBack(dz, [&]() BN_INLINE { return x; });
    AddGradients(worker.norm(), dz, x, sums);
    WinnerWord<Type> word = 0;
    ForEachLane<Type>([&](int lane) {
      constexpr int kLanesPerWord = kLanesOf<Type> / 4;
      const uint8_t own = number.words[lane / kLanesPerWord] >> lane % kLanesPerWord * 16;
      word |= WinnerWord<Type>{own} << 8 * lane;
    });
    *reinterpret_cast<WinnerWord<Type>*>(p.buffers.winners + element) = word;
  });

  // The block's lanes form an array [any, channels].
  auto* shared = reinterpret_cast<Sums*>(SharedMemory());
  ForEachLane<Type>([&](int lane) { shared[ThreadIndex() * kLanesOf<Type> + lane] = sums[lane]; });
  SyncBlock();
  const int channels = p.problem.channels;
  float* part = p.buffers.partial_sums + int64_t{BlockIndex()} * 2 * channels;
  for (int channel = ThreadIndex(); channel < channels; channel += kThreads) {
    const Sums total = MergeEvery<4>(
        channel, channels, p.packets.Quotient(kThreads) * channels,
        [&](int index) { return shared[index]; }, Sums{});
    part[channel] =
        total.dz_times_deviation * InverseDeviation(p.buffers.var[channel], p.problem.epsilon);
    part[channels + channel] = total.dz;
  }
}

// Every element asks the windows over it whether it won them, which needs no atomics.
template <typename Type, bool kWide>
BN_CROWDED_KERNEL(kThreads, kBlocksPerMultiprocessor)
void PoolInputGradient(BN_PARAMETER Parameters p) {
  const Buffers& buffers = p.buffers;
  const Axis& rows = p.problem.rows;
  const Axis& columns = p.problem.columns;
  const Worker<Type> worker(p);
  Lanes<Type, Correction> correction;
  ForEachLane<Type>([&](int lane) {
    const int own = worker.channel() + lane;
    correction[lane] = Correction::Of(1, worker.InverseDeviationOf(lane), buffers.count[own],
                                      buffers.dscale[own], buffers.dbias[own]);
  });

  // The previous pass ended at the end, and left that in L2.
  worker.template ForEachPlace<true>([&](const Place& tile) BN_INLINE {
    constexpr int kPixels = kStride * kStride;
    constexpr int kWindows = kOverlap * kOverlap;
    Packet x[kPixels];
    const auto with_pixel = [&](int pixel, auto use) BN_INLINE {
      const int row = Start(rows, tile.row) + pixel / kStride;
      const int column = Start(columns, tile.column) + pixel % kStride;
      use(worker.InX(tile, row, column),
          IsWithin(row, rows.length) && IsWithin(column, columns.length));
    };
    Unrolled<kPixels>([&](int pixel) {
      with_pixel(pixel,
                 [&](int64_t element, bool inside) { x[pixel] = worker.LoadX(element, inside); });
    });
    Lanes<Type> dy[kWindows];
    WinnerWord<Type> winners[kWindows];
    Unrolled<kWindows>([&](int back) {
      const int row = tile.row - back / kOverlap;
      const int column = tile.column - back % kOverlap;
      const bool exists = IsWithin(row, rows.windows) && IsWithin(column, columns.windows);
      const int64_t element = worker.InY(tile, row, column);
      dy[back] = worker.template LoadDy<kWide>(element, exists);
      winners[back] =
          exists ? *reinterpret_cast<const WinnerWord<Type>*>(buffers.winners + element) : 0;
    });

    Unrolled<kPixels>([&](int pixel) {
      Lanes<Type> dx{};
      Unrolled<kWindows>([&](int back) {
        const int row = back / kOverlap * kStride + pixel / kStride;
        const int column = back % kOverlap * kStride + pixel % kStride;
        if (row >= kLargestWindow || column >= kLargestWindow) return;
        ForEachLane<Type>([&](int lane) {
          const uint8_t winner = winners[back] >> 8 * lane;
          if (winner == row * kLargestWindow + column) dx[lane] += dy[back][lane];
        });
      });
      const Lanes<Type> own = Widen<Type>(x[pixel]);
      const auto norm = worker.norm();
      norm.PullBack(dx, [&]() BN_INLINE { return own; });
      dx = Corrected(norm, norm.DirectTerm(dx), own, correction);
      with_pixel(pixel, [&](int64_t element, bool inside) {
        StoreLanes(buffers.dx, element, false, dx, CachePolicy::Drop(), inside);
      });
    });
  });
}

using Kernel = void (*)(Parameters);

struct Kernels {
  Kernel normalise;
  Kernel gradient_sums;
  Kernel input_gradient;
};

template <typename Type, bool kWide>
Kernels KernelsOf() {
  return {PoolNormalise<Type, kWide>, PoolGradientSums<Type, kWide>,
          PoolInputGradient<Type, kWide>};
}

Kernels KernelsFor(DataType type, bool wide) {
  return WithType(type, [&](auto element) {
    using Type = decltype(element);
    return wide ? KernelsOf<Type, kLanesOf<Type> == 8>() : KernelsOf<Type, false>();
  });
}

Parameters Over(const Problem& problem, const Buffers& buffers, int rows, int columns) {
  const int packets = problem.channels * BytesOf(problem.type) / kPacketBytes;
  const int places = problem.images * rows * columns;
  const int blocks = std::min(CeilDiv(places, kThreads / packets),
                              kWaves * kBlocksPerMultiprocessor * CurrentDevice().multiprocessors);
  return {problem, buffers, Divisor(packets), Divisor(rows), Divisor(columns), places, blocks};
}

void Run(Kernel Kernels::* pass, const Parameters& p, int shared_bytes, void* stream) {
  LoadKernels();
  Launch(KernelsFor(p.problem.type, p.problem.wide).*pass, p, {p.blocks, kThreads, shared_bytes},
         stream);
}

}  // namespace

void LoadKernels() {
  OncePerDevice([](const DeviceLimits& device) {
    for (const DataType type : {DataType::kFloat16, DataType::kBFloat16, DataType::kFloat32}) {
      for (const bool wide : {false, true}) {
        const auto [normalise, gradient_sums, input_gradient] = KernelsFor(type, wide);
        for (const Kernel kernel : {normalise, gradient_sums, input_gradient}) {
          LoadKernel(kernel, device);
        }
      }
    }
  });
}

void Normalise(const Problem& problem, const Buffers& buffers, void* stream) {
  Run(&Kernels::normalise, Over(problem, buffers, problem.rows.windows, problem.columns.windows), 0,
      stream);
}

void GradientSums(const Problem& problem, const Buffers& buffers, void* stream) {
  Parameters p = Over(problem, buffers, problem.rows.windows, problem.columns.windows);
  p.blocks = buffers.parts;
  Run(&Kernels::gradient_sums, p, kThreads * sizeof(Lanes<Float16, cuda::GradientSums>), stream);
}

void InputGradient(const Problem& problem, const Buffers& buffers, void* stream) {
  const auto tiles = [](const Axis& axis) { return CeilDiv(axis.padding + axis.length, kStride); };
  Run(&Kernels::input_gradient, Over(problem, buffers, tiles(problem.rows), tiles(problem.columns)),
      0, stream);
}

}  // namespace bn::cuda::pool
