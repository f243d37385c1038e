// Completes dy where it lands in shared memory. Each x then meets the cotangents of its windows
// once, for its own gradient, that of the taps, and the sums of its norm.
#include "cuda/depthwise/depthwise.h"
#include "cuda/depthwise/tile.cuh"

namespace bn::cuda::depthwise {
namespace {

// What reaches y through its moments.
struct alignas(kPacketBytes) ThroughMoments {
  float mean;
  Correction correction;
};

// A thread's sums: those of the taps, and then those in `Sum`.
template <typename Type, typename Window>
using Sums = Word<Type>[Window::kTaps + kOtherSums];

// For the strip in row `phase` of a stride. `g` is the cotangent of the window that starts there.
template <typename Type, typename Window>
BN_DEVICE void Correlate(const Parameters& p, const Block<Type, Window>& block, const char* g,
                         int phase, Strip<Type>& h, Strip<Type>& dh, Sums<Type, Window>& sums) {
  constexpr int kStride = Window::kStride;
  constexpr int kHalo = (Window::kColumns - 1) / kStride;
  const Word<Type>* const taps = block.taps();
  Unrolled<Window::kRows>([&](int row) BN_INLINE {
    if (row % Window::kRowStride != phase) return;
    const char* const line = g - row / Window::kRowStride * p.cuts.windows.row_bytes;
    Word<Type> values[kHalo + kStrip / kStride];
    const auto load = [&](int column) BN_INLINE {
      values[kHalo + column] = Word<Type>::At(line + column * Window::kChunkBytes);
    };
    Unrolled<kStrip / kStride - 1>([&](int column) { load(column + 1); });
#pragma unroll
    for (int offset = 0; offset < Window::kColumns; ++offset) {
      if (Window::kIsLine && offset == p.problem.columns.size) break;
      if (offset % kStride == 0) load(-offset / kStride);
      const Word<Type> tap = taps[row * Window::kColumns + offset];
      Word<Type>& sum = sums[row * Window::kColumns + offset];
      ForEachInStrip<Type>([&](int column, int lane) {
        if ((column - offset) % kStride != 0) return;
        const float cotangent = values[kHalo + (column - offset) / kStride].lanes[lane];
        dh[column][lane] = fmaf(cotangent, tap.lanes[lane], dh[column][lane]);
        sum.lanes[lane] = fmaf(cotangent, h[column][lane], sum.lanes[lane]);
      });
    }
  });
}

// One strip, from x in shared memory to dx.
template <typename Type, typename Window>
BN_DEVICE void Differentiate(const Parameters& p, const Block<Type, Window>& block, const char* x,
                             const char* g, int phase, uint32_t inside, char* dx,
                             Sums<Type, Window>& sums) {
  constexpr int kLanes = kWordLanes<Type>;
  constexpr int kPackets = Strip<Type>::kPackets;
  const Problem& problem = p.problem;
  const auto load = [&](Strip<Type>& strip) BN_INLINE {
    Unrolled<kStrip>([&](int column) {
      Type::Widen(*reinterpret_cast<const uint32_t*>(x + column * Window::kChunkBytes),
                  strip[column]);
    });
  };
  const auto norm_of_word = [&]() BN_INLINE {
    Lanes<Type, Affine> affine;
    ForEachLane<Type>([&](int lane) {
      affine[lane] =
          block.template InTable<Affine>(p.cuts.affines, block.word * kLanes + lane % kLanes);
    });
    return affine;
  };
  const auto clear_padding = [&](Strip<Type>& strip) BN_INLINE {
    ForEachInStrip<Type>([&](int column, int lane) {
      strip[column][lane] = HasLane(inside, column) ? strip[column][lane] : 0;
    });
  };

  Strip<Type> h;
  load(h);
  if (problem.normalises) {
    WithNorm(problem.activation, norm_of_word(), [&](const auto& norm) BN_INLINE {
      Unrolled<kPackets>(
          [&](int i) BN_INLINE { h.packets[i] = norm.Activated(norm.Normalised(h.packets[i])); });
    });
    clear_padding(h);
  }
  Strip<Type> dh{};
  Correlate<Type, Window>(p, block, g, phase, h, dh, sums);
  if (problem.normalises) {
    // Reading x again spares the registers that would hold it.
    ForgetMemory();
    load(h);
    const auto affine = norm_of_word();
    WithNorm(problem.activation, affine, [&](const auto& norm) BN_INLINE {
      Unrolled<kPackets>([&](int i) BN_INLINE {
        norm.PullBack(dh.packets[i], [&]() BN_INLINE { return h.packets[i]; });
      });
    });
    ForEachInStrip<Type>([&](int column, int lane) {
      float& dz = dh[column][lane];
      if (HasLane(inside, column)) {
        float& scale_sum = sums[Window::kTaps + kScaleSum].lanes[lane];
        scale_sum = fmaf(dz, h[column][lane] - affine[lane].mean, scale_sum);
        sums[Window::kTaps + kBiasSum].lanes[lane] += dz;
      }
      dz = affine[lane].PullBack(dz);
    });
  }
  block.Store(dx, inside, [&](int column) { return Type::Narrow(dh[column]); });
}

// The threads that completed dy have each left a packet of sums. Team n takes every nth.
template <typename Type, typename Window>
BN_DEVICE Word<Type> ShiftSum(const Parameters& p, const Block<Type, Window>& block) {
  Word<Type> total{};
  const auto* const left = reinterpret_cast<const Word<Type>*>(SharedMemory() + p.cuts.shift_sums);
  const int count = p.cuts.packets.Quotient(BlockThreads());
  for (int i = block.team; i < count; i += p.cuts.teams) {
    const Word<Type> term = left[i * p.cuts.words.value() + block.word];
    Unrolled<kWordLanes<Type>>([&](int lane) { total.lanes[lane] += term.lanes[lane]; });
  }
  return total;
}

template <typename Type, typename Window>
BN_DEVICE void HandInSums(const Parameters& p, const Block<Type, Window>& block,
                          const Sums<Type, Window>& sums) {
  constexpr int kCount = Window::kTaps + kOtherSums;
  const int words = p.cuts.words.value();
  const int taps = p.problem.taps();
  auto* const teams = reinterpret_cast<Word<Type>*>(SharedMemory() + p.cuts.y) + block.word;
  float* const part = static_cast<float*>(p.buffers.workspace.data) + block.channel() +
                      int64_t{block.part} * (taps + kOtherSums) * p.problem.channels;
  Unrolled<CeilDiv(kCount, kSumsAtOnce)>([&](int round) BN_INLINE {
    const int first = round * kSumsAtOnce;
    Unrolled<kSumsAtOnce>([&](int i) {
      if (first + i < kCount && block.computes()) {
        teams[(i * p.cuts.teams + block.team) * words] = sums[first + i];
      }
    });
    SyncBlock();
#pragma unroll 1
    for (int i = block.team; block.computes() && i < kSumsAtOnce; i += p.cuts.teams) {
      const int index = first + i;
      if (index >= kCount || (index >= taps && index < Window::kTaps)) continue;
      Word<Type> total{};
#pragma unroll 4
      for (int team = 0; team < p.cuts.teams; ++team) {
        const Word<Type> term = teams[(i * p.cuts.teams + team) * words];
        Unrolled<kWordLanes<Type>>([&](int lane) { total.lanes[lane] += term.lanes[lane]; });
      }
      const int row = index < taps ? index : index - Window::kTaps + taps;
      *reinterpret_cast<Word<Type>*>(part + row * p.problem.channels) = total;
    }
    SyncBlock();
  });
}

// No window reads past this, and a NaN there must not meet a zero cotangent.
BN_DEVICE int Reach(const Axis& axis) {
  const int end = (axis.outputs - 1) * axis.stride + axis.span() - axis.padding;
  return end < axis.length ? end : axis.length;
}

template <typename Type, typename Window>
BN_CROWDED_KERNEL(kMostThreads, BlocksPerMultiprocessor(Pass::kBackward, Window::kTaps))
void DepthwiseBackward(BN_PARAMETER Parameters p) {
  constexpr int kStride = Window::kStride;
  constexpr int kRowStride = Window::kRowStride;
  const Problem& problem = p.problem;
  const Plan& cuts = p.cuts;
  const Axis& rows = problem.rows;
  const Axis& columns = problem.columns;
  const Block<Type, Window> block(p);
  const Plane x{rows.length, columns.length, Reach(rows), Reach(columns)};
  const Plane y{rows.outputs, columns.outputs, rows.outputs, columns.outputs};
  constexpr int kRowHalo = (Window::kRows - 1) / kRowStride;
  const int halo = ((Window::kIsLine ? columns.size : Window::kColumns) - 1) / kStride;
  const auto first_x = [&](const Point& corner) {
    return Point{corner.image, corner.row - rows.padding % kRowStride,
                 corner.column - columns.padding % kStride};
  };
  const auto first_y = [&](const Point& corner) {
    return Point{corner.image, (corner.row + rows.padding) / kRowStride - kRowHalo * rows.dilation,
                 (corner.column + columns.padding) / kStride - halo * columns.dilation};
  };
  const Share of_y = block.ShareOf(cuts.windows);
  const Share of_x = block.ShareOf(cuts.own);
  auto& shift_sums =
      reinterpret_cast<Lanes<Type>*>(SharedMemory() + cuts.shift_sums)[ThreadIndex()];

  const auto prepare = [&]() BN_INLINE {
    block.Prepare();
    if (problem.finishes) shift_sums = {};
    for (int i = ThreadIndex(); problem.measures && i < block.channels(); i += BlockThreads()) {
      const int c = block.first_channel + i;
      block.template InTable<ThroughMoments>(cuts.corrections, i) = {
          p.buffers.y_mean[c], {-p.buffers.dy_sum[c], -2 * p.buffers.dy_squares[c]}};
    }
  };

  const auto fetch = [&](const Point& corner, char* stage) BN_INLINE {
    block.Fetch(cuts.windows, of_y, first_y(corner), y, p.buffers.dy, stage);
    if (problem.needs_y()) {
      block.Fetch(cuts.windows, of_y, first_y(corner), y, p.buffers.y, SharedMemory() + cuts.y);
    }
    block.Fetch(cuts.own, of_x, first_x(corner), x, p.buffers.x, stage + cuts.windows.bytes);
  };

  const auto complete = [&](const Point& corner, char* stage) BN_INLINE {
    const auto change = [&](auto body) BN_INLINE {
      block.ForEachPacket(
          cuts.windows, of_y, first_y(corner), y, [&](int offset, int row, bool inside) BN_INLINE {
            if (!inside) return;
            Packet& packet = *reinterpret_cast<Packet*>(stage + offset);
            Lanes<Type> g = Widen<Type>(packet);
            body(g, *reinterpret_cast<const Packet*>(SharedMemory() + cuts.y + offset), row);
            packet = Narrow(g);
          });
    };
    if (problem.measures) {
      const auto through = block.template OfPacket<ThroughMoments>(cuts.corrections);
      change([&](Lanes<Type>& g, const Packet& packet, int) BN_INLINE {
        const Lanes<Type> own = Widen<Type>(packet);
        ForEachLane<Type>([&](int lane) {
          g[lane] = through[lane].correction(g[lane], own[lane] - through[lane].mean);
        });
      });
    }
    if (!problem.finishes) return;
    // A tile's halo is counted by the tile before it, if there is one.
    const int first_row = corner.row < rows.dilation ? 0 : (corner.row + rows.padding) / kRowStride;
    const bool is_own = corner.column < columns.dilation || of_y.column >= halo * columns.dilation;
    Lanes<Type> total = shift_sums;
    change([&](Lanes<Type>& g, const Packet& packet, int row) BN_INLINE {
      const Activator<BasicActivations> finish{problem.finish.index, 0};
      if (!finish.IsNone()) finish.PullBack(Widen<Type>(packet), g);
      if (is_own && row >= first_row) AddTo(total, g);
    });
    shift_sums = total;
  };

  Sums<Type, Window> sums = {};
  const auto compute = [&](const Point& corner, const char* stage) BN_INLINE {
    const Point origin = first_x(corner);
    const int column = origin.column + block.strip * kStrip * columns.dilation;
    const uint32_t inside = block.Inside(column, columns.length);
    const char* const own =
        stage + cuts.windows.bytes + block.InRegion(cuts.own, 0, block.strip * kStrip);
    const char* const g =
        stage + block.InRegion(cuts.windows, kRowHalo, block.strip * (kStrip / kStride) + halo);
    block.ForEachStrip([&](int place) BN_INLINE {
      Unrolled<kRowStride>([&](int phase) BN_INLINE {
        const int row = place * kRowStride + phase;
        const Point first{origin.image, origin.row + row * rows.dilation, column};
        if (!IsWithin(first.row, rows.length) || inside == 0) return;
        Differentiate<Type, Window>(p, block, own + row * cuts.own.row_bytes,
                                    g + place * cuts.windows.row_bytes, phase, inside,
                                    block.InTensor(p.buffers.dx, x, first), sums);
      });
    });
  };

  block.Run(prepare, fetch, complete, compute);
  if (problem.finishes) sums[Window::kTaps + kShiftSum] = ShiftSum(p, block);
  HandInSums<Type, Window>(p, block, sums);
}

BN_HOST_DEVICE int SumCount(const Problem& problem) {
  return (problem.taps() + kOtherSums) * problem.channels;
}

BN_KERNEL(kTotalThreads) void DepthwiseSums(BN_PARAMETER Parameters p) {
  const Problem& problem = p.problem;
  ForEachTotal<Total>(
      p.buffers.workspace, p.cuts.parts, SumCount(problem), [&](int entry, Total total) {
        const int sum = entry / problem.channels - problem.taps();
        const int channel = entry % problem.channels;
        if (sum < 0) p.buffers.dtaps[entry] = total.value;
        if (sum == kShiftSum && problem.finishes) p.buffers.dshift[channel] = total.value;
        if (sum == kBiasSum && problem.normalises) p.buffers.dbias[channel] = total.value;
        if (sum == kScaleSum && problem.normalises) {
          p.buffers.dscale[channel] =
              total.value * InverseDeviation(p.buffers.var[channel], problem.epsilon);
        }
      });
}

constexpr auto kKernelOf = [](auto type, auto window) -> Kernel {
  return DepthwiseBackward<decltype(type), decltype(window)>;
};

}  // namespace

void LoadBackwardKernels() {
  OncePerDevice([](const DeviceLimits& device) {
    LoadEach(kKernelOf, device);
    LoadKernel(DepthwiseSums, device);
  });
}

void Backward(const Problem& problem, const Plan& plan, const Buffers& buffers, void* stream) {
  LoadBackwardKernels();
  const Parameters p{problem, plan, buffers};
  LaunchFor(kKernelOf, p, stream);
  Launch(DepthwiseSums, p, GridForTotals<Total>(plan.parts, SumCount(problem)), stream);
}

}  // namespace bn::cuda::depthwise
