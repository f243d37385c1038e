// Normalises x where it lands in shared memory, convolves it, and measures y as it is stored.
#include "cuda/depthwise/depthwise.h"
#include "cuda/depthwise/tile.cuh"

namespace bn::cuda::depthwise {
namespace {

// `h` is where the first window starts.
template <typename Type, typename Window, int kHeight>
BN_DEVICE void Convolve(const Parameters& p, const Block<Type, Window>& block, const char* h,
                        Strip<Type> (&sums)[kHeight]) {
  constexpr int kReach = (kStrip - 1) * Window::kStride;
  const Word<Type>* const taps = block.taps();
  Unrolled<(kHeight - 1) * Window::kRowStride + Window::kRows>([&](int row) BN_INLINE {
    const char* const line = h + row * p.cuts.windows.row_bytes;
    Word<Type> values[kReach + Window::kColumns];
    const auto load = [&](int column) BN_INLINE {
      values[column] = Word<Type>::At(line + column * Window::kChunkBytes);
    };
    Unrolled<kReach>(load);
#pragma unroll
    for (int offset = 0; offset < Window::kColumns; ++offset) {
      if (Window::kIsLine && offset == p.problem.columns.size) break;
      load(kReach + offset);
      Unrolled<kHeight>([&](int result) BN_INLINE {
        const int tap_row = row - result * Window::kRowStride;
        if (tap_row < 0 || tap_row >= Window::kRows) return;
        const Word<Type> tap = taps[tap_row * Window::kColumns + offset];
        ForEachInStrip<Type>([&](int column, int lane) {
          const float value = values[column * Window::kStride + offset].lanes[lane];
          sums[result][column][lane] = fmaf(value, tap.lanes[lane], sums[result][column][lane]);
        });
      });
    }
  });
}

// Only the first lane counts, until `Recentre`.
template <typename Type>
BN_DEVICE void Measure(const uint32_t (&words)[kStrip], uint32_t inside,
                       Moments (&moments)[kWordLanes<Type>]) {
  Strip<Type> y;
  Unrolled<kStrip>([&](int column) { Type::Widen(words[column], y[column]); });
  if (moments[0].count == 0) {
    // A single value may be an outlier. Differences keep a constant channel exact.
    const float weight = FastReciprocal(CountBits(inside));
    ForEachInStrip<Type>([&](int column, int lane) {
      float& shift = moments[lane].shift;
      if (column == 0) shift = y[0][lane];
      if (HasLane(inside, column)) shift = fmaf(y[column][lane] - y[0][lane], weight, shift);
    });
  }
  ForEachInStrip<Type>([&](int column, int lane) {
    if (HasLane(inside, column)) moments[lane].Add(y[column][lane]);
  });
  moments[0].count += CountBits(inside);
}

template <int kLanes>
BN_DEVICE void Recentre(Moments (&moments)[kLanes]) {
  Unrolled<kLanes>([&](int lane) {
    moments[lane].count = moments[0].count;
    moments[lane] = moments[lane].Around(moments[lane].Mean());
  });
}

template <typename Type, typename Window>
BN_DEVICE void HandInMoments(const Parameters& p, const Block<Type, Window>& block,
                             const Moments (&own)[kWordLanes<Type>]) {
  const int slice = p.cuts.tiling.slice;
  auto* const teams = reinterpret_cast<Moments*>(SharedMemory() + p.cuts.y);
  Unrolled<kWordLanes<Type>>([&](int lane) {
    if (block.computes())
      teams[block.team * slice + block.word * kWordLanes<Type> + lane] = own[lane];
  });
  SyncBlock();
  auto* const part = static_cast<Moments*>(p.buffers.workspace.data) +
                     int64_t{block.part} * p.problem.channels + block.first_channel;
  for (int i = ThreadIndex(); i < block.channels(); i += BlockThreads()) {
    part[i] = MergeEvery<4>(
        1, 1, p.cuts.teams, [&](int team) { return teams[team * slice + i]; }, teams[i]);
  }
}

template <typename Type, typename Window>
BN_CROWDED_KERNEL(kMostThreads, BlocksPerMultiprocessor(Pass::kForward, Window::kTaps))
void DepthwiseForward(BN_PARAMETER Parameters p) {
  constexpr int kLanes = kWordLanes<Type>;
  constexpr int kHeight = StripHeight(Pass::kForward, Window::kRows, Window::kStride);
  const Problem& problem = p.problem;
  const Axis& rows = problem.rows;
  const Axis& columns = problem.columns;
  const Block<Type, Window> block(p);
  const Plane x{rows.length, columns.length, rows.length, columns.length};
  const Plane y{rows.outputs, columns.outputs, rows.outputs, columns.outputs};
  const Region& windows = p.cuts.windows;
  const Share share = block.ShareOf(windows);
  const auto origin = [&](const Point& corner) {
    return Point{corner.image, corner.row * Window::kRowStride - rows.padding,
                 corner.column * Window::kStride - columns.padding};
  };

  const auto fetch = [&](const Point& corner, char* stage) BN_INLINE {
    block.Fetch(windows, share, origin(corner), x, p.buffers.x, stage);
  };

  const auto normalise = [&](const Point& corner, char* stage) BN_INLINE {
    if (!problem.normalises) return;
    const auto affine = block.template OfPacket<Affine>(p.cuts.affines);
    WithNorm(problem.activation, affine, [&](const auto& norm) BN_INLINE {
      block.ForEachPacket(windows, share, origin(corner), x,
                          [&](int offset, int, bool inside) BN_INLINE {
                            Packet& packet = *reinterpret_cast<Packet*>(stage + offset);
                            if (inside)
                              packet = norm.ActivatedPacket(norm.Normalised(Widen<Type>(packet)));
                          });
    });
  };

  Word<Type> shift{};
  Moments moments[kLanes] = {};
  const auto compute = [&](const Point& corner, const char* stage) BN_INLINE {
    const int column = corner.column + block.strip * kStrip * columns.dilation;
    const uint32_t inside = block.Inside(column, columns.outputs);
    const char* const h =
        stage + block.InRegion(windows, 0, block.strip * kStrip * Window::kStride);
    block.ForEachStrip([&](int place) BN_INLINE {
      const int row = place * kHeight;
      const Point first{corner.image, corner.row + row * rows.dilation, column};
      if (first.row >= rows.outputs || inside == 0) return;
      Strip<Type> strips[kHeight];
      Unrolled<kHeight>([&](int i) BN_INLINE {
        ForEachInStrip<Type>(
            [&](int column, int lane) { strips[i][column][lane] = shift.lanes[lane]; });
      });
      Convolve<Type, Window>(p, block, h + row * Window::kRowStride * windows.row_bytes, strips);
      uint32_t words[kHeight][kStrip];
      const auto finish = [&](auto f) BN_INLINE {
        Unrolled<kHeight * kStrip>([&](int i) {
          words[i / kStrip][i % kStrip] = ActivatedWord<Type>(f, strips[i / kStrip][i % kStrip]);
        });
      };
      AllActivations::With(problem.finish.index, problem.finish.parameter, finish);
      Unrolled<kHeight>([&](int i) BN_INLINE {
        const Point start{first.image, first.row + i * rows.dilation, first.column};
        if (i > 0 && start.row >= rows.outputs) return;
        block.Store(block.InTensor(p.buffers.y, y, start), inside,
                    [&](int column) { return words[i][column]; });
        if (problem.measures) Measure<Type>(words[i], inside, moments);
      });
    });
    if (problem.measures) Recentre(moments);
  };

  const auto prepare = [&]() BN_INLINE {
    block.Prepare();
    Unrolled<kLanes>([&](int lane) {
      if (problem.finishes && block.computes())
        shift.lanes[lane] = p.buffers.shift[block.channel() + lane];
    });
  };
  block.Run(prepare, fetch, normalise, compute);
  if (problem.measures) HandInMoments(p, block, moments);
}

BN_KERNEL(kTotalThreads) void DepthwiseMoments(BN_PARAMETER Parameters p) {
  ForEachTotal<Moments>(p.buffers.workspace, p.cuts.parts, p.problem.channels,
                        [&](int channel, const Moments& total) {
                          p.buffers.y_mean[channel] = total.Mean();
                          p.buffers.y_var[channel] = total.Variance();
                          p.buffers.y_count[channel] = total.count;
                        });
}

constexpr auto kKernelOf = [](auto type, auto window) -> Kernel {
  return DepthwiseForward<decltype(type), decltype(window)>;
};

}  // namespace

void LoadForwardKernels() {
  OncePerDevice([](const DeviceLimits& device) {
    LoadEach(kKernelOf, device);
    LoadKernel(DepthwiseMoments, device);
  });
}

void Forward(const Problem& problem, const Plan& plan, const Buffers& buffers, void* stream) {
  LoadForwardKernels();
  const Parameters p{problem, plan, buffers};
  LaunchFor(kKernelOf, p, stream);
  if (!problem.measures) return;
  Launch(DepthwiseMoments, p, GridForTotals<Moments>(plan.parts, problem.channels), stream);
}

}  // namespace bn::cuda::depthwise
