// One pass over x finds every gradient. With g for y's whole cotangent, moments included:
//
//   dh = g W'    which goes back through the activation to dx and the norm's two sums
//   dW = h' g    where h takes x's place in shared memory
#include "cuda/common/once.h"
#include "cuda/common/totals.cuh"
#include "cuda/projection/plan.h"
#include "cuda/projection/shared.cuh"

namespace bn::cuda::projection {
namespace {

static_assert(kRowsOfWarp == 8 * kPackets);

struct Parameters {
  Problem problem;
  Buffers buffers;
  Plan plan;
};

template <typename Type, int kGroups>
class Block {
  static constexpr int kLanes = kLanesOf<Type>;
  static constexpr int kChannels = kGroups * kGroupChannels;
  static constexpr int kPitch = PitchOfY(kBytesOf<Type>, kGroups);
  static constexpr int kRowPackets = kChannels / kLanes;
  static constexpr int kWarpInputs = 4 * kLanes;
  static constexpr int kStrips = kWarpInputs / 16;
  using Factor = Transposed<Type>;

 public:
  // Blocks that share a tile of dy are neighbours, and so read it together.
  BN_DEVICE explicit Block(const Parameters& p)
      : p_(p),
        plan_(p.plan),
        row_block_(BlockIndex() / plan_.slices),
        first_input_(BlockIndex() % plan_.slices * plan_.slice_inputs),
        row_warp_(SameInWarp(WarpIndex() / plan_.column_warps)),
        column_warp_(SameInWarp(WarpIndex() % plan_.column_warps)),
        row_(row_warp_ * kRowsOfWarp + RowOfQuad(LaneIndex() / 4)) {
    const int packet = first_input_ / kLanes + OwnPacket();
    const InPiece in = FindInPieces(p.buffers.pieces, kLanes, packet);
    x_ = static_cast<const Packet*>(in.x) + in.packet;
    dx_ = static_cast<Packet*>(in.dx) + in.packet;
    x_packets_ = packet * kLanes < p.problem.inputs ? in.packets : 0;
  }

  BN_DEVICE void Run() {
    const int last_stage = (plan_.stages - 1) * plan_.stage_bytes;
#pragma unroll 1
    for (int i = 0; i < plan_.stages - 1; ++i) {
      Fetch(row_block_ + i * plan_.row_blocks, i * plan_.stage_bytes);
    }
    ShareTables();
    SyncBlock();
    int stage = 0, finished = last_stage;
#pragma unroll 1
    for (int tile = row_block_; tile < plan_.tiles; tile += plan_.row_blocks) {
      plan_.stages == 3 ? AwaitCopies<1>() : AwaitCopies<0>();
      if (p_.problem.measures || kBytesOf<Type> == 4) CompleteCotangent(tile, stage);
      SyncBlock();
      Fetch(tile + (plan_.stages - 1) * plan_.row_blocks, finished);
      PullBack(tile, stage);
      SyncWarp();
      AddWeightGradients(stage);
      finished = stage;
      stage = stage == last_stage ? 0 : stage + plan_.stage_bytes;
    }
    HandIn();
  }

 private:
  BN_DEVICE int OwnPacket() const { return column_warp_ * 4 + LaneIndex() % 4; }
  BN_DEVICE int RowsLeft(int tile) const { return p_.problem.rows - tile * plan_.tile_rows; }
  BN_DEVICE Packet& SlotOfX(int stage, int i) const {
    return SharedAt<Packet>(stage + (row_ + 8 * i) * plan_.x_pitch + OwnPacket() * kPacketBytes);
  }

  // Calls `visit(row, offset)` for the thread's packets in a tile of y, which share their channels.
  template <typename Visit>
  BN_DEVICE void ForEachOfY(Visit visit) const {
    const int step = BlockThreads() / kRowPackets, first = ThreadIndex() / kRowPackets;
#pragma unroll 2
    for (int row = first < step ? first : plan_.tile_rows; row < plan_.tile_rows; row += step) {
      visit(row, row * kPitch + ThreadIndex() % kRowPackets * kPacketBytes);
    }
  }

  BN_DEVICE void Fetch(int tile, int stage) const {
    if (tile < plan_.tiles) {
      const int first = tile * plan_.tile_rows, rows = RowsLeft(tile);
      Unrolled<kPackets>([&](int i) {
        StartPacketCopyOrZeros(&SlotOfX(stage, i), x_, first + row_ + 8 * i,
                               x_packets_ * kPacketBytes, x_packets_ && row_ + 8 * i < rows);
      });
      const int packet = ThreadIndex() % kRowPackets, bytes = p_.problem.channels * kBytesOf<Type>;
      ForEachOfY([&](int row, int offset) {
        const auto fetch = [&](int plane, const void* tensor) {
          StartPacketCopyOrZeros(&SharedAt<Packet>(stage + plane + offset),
                                 static_cast<const Packet*>(tensor) + packet, first + row, bytes,
                                 row < rows && packet * kPacketBytes < bytes);
        };
        fetch(plan_.dy, p_.buffers.dy);
        if (p_.problem.measures) fetch(plan_.y, p_.buffers.y);
      });
    }
    CloseCopyBatch();
  }

  BN_DEVICE void ShareTables() const {
    const Buffers& b = p_.buffers;
    const int channels = p_.problem.channels;
#pragma unroll 4
    for (int i = ThreadIndex(); i < plan_.slice_inputs * kRowPackets; i += BlockThreads()) {
      // In this order, a thread's results are neighbouring inputs.
      const int row = i / kRowPackets, within = row % kWarpInputs,
                channel = i % kRowPackets * kLanes;
      const int input =
          first_input_ + row - within + within % 8 / 2 * kLanes + within / 8 * 2 + row % 2;
      Packet wide[2] = {};
      Unrolled<kLanes / 4>([&](int half) {
        LoadConstantPacket(
            static_cast<const float*>(b.weights) + input * channels + channel + 4 * half,
            wide[half].words, input < p_.problem.inputs && channel < channels);
      });
      SharedAt<Packet>(plan_.weights + row * kPitch + channel * kBytesOf<Type>) =
          Factors<Type>(Narrow(Widen<Type>(kLanes == 8, &wide[0], &wide[1])));
    }
    AffineTable{plan_.affine, plan_.slice_inputs}.Fill(p_.problem, b, first_input_);
    for (int channel = ThreadIndex(); channel < kChannels; channel += BlockThreads()) {
      const bool inside = p_.problem.measures && channel < channels;
      float* const entry = &SharedAt<float>(plan_.vectors) + channel;
      entry[0] = inside ? b.y_mean[channel] : 0;
      entry[kChannels] = inside ? b.dy_sum[channel] : 0;
      entry[2 * kChannels] = inside ? 2 * b.dy_squares[channel] : 0;
    }
  }

  // Turns the packets of dy that the thread has fetched into g.
  BN_DEVICE void CompleteCotangent(int tile, int stage) const {
    const auto vector = [&](int i) {
      const int channel = ThreadIndex() % kRowPackets * kLanes;
      return LanesAt<Type>(plan_.vectors + (i * kChannels + channel) * sizeof(float));
    };
    const Lanes<Type> mean = vector(0), constant = vector(1), slope = vector(2);
    const int rows = RowsLeft(tile);
    ForEachOfY([&](int row, int offset) {
      Packet& slot = SharedAt<Packet>(stage + plan_.dy + offset);
      Lanes<Type> g = Widen<Type>(slot);
      if (p_.problem.measures) {
        const Lanes<Type> y = Widen<Type>(SharedAt<Packet>(stage + plan_.y + offset));
        ForEachLane<Type>([&](int lane) {
          g[lane] = fmaf(y[lane] - mean[lane], slope[lane], g[lane] + constant[lane]);
        });
      }
      if (row < rows) slot = Factors<Type>(Narrow(g));
    });
  }

  BN_DEVICE void TimesTransposedWeights(int stage, Lanes<Type> (&dh)[kPackets]) const {
    const int lane = LaneIndex();
    const int g = stage + plan_.dy + lane / 16 * kPacketBytes +
                  (row_warp_ * kRowsOfWarp + RowOfQuad(lane % 8) + (lane & 8)) * kPitch;
    const int weights = plan_.weights + (lane & 8) * 2 +
                        (column_warp_ * kWarpInputs + lane % 8 + lane / 16 * 8) * kPitch;
    float sums[kBands][kLanes / 2][4] = {};
    Unrolled<kRowPackets / 2>([&](int step) {
      uint32_t left[kBands][4], right[kStrips][4];
      const auto load = [&](int first, int i, uint32_t (&words)[4]) {
        LoadMatrices<false>(&SharedAt<char>(first + i * 16 * kPitch + step * 2 * kPacketBytes),
                            words);
      };
      Unrolled<kBands>([&](int band) { load(g, band, left[band]); });
      Unrolled<kStrips>([&](int strip) { load(weights, strip, right[strip]); });
      Unrolled<kBands * kLanes / 2>([&](int i) {
        const int band = i % kBands, j = i / kBands;
        const uint32_t* words = &right[j / 2][j % 2 * 2];
        Type::MultiplyAdd(left[band], words[0], words[1], sums[band][j]);
      });
    });
    Unrolled<kPackets * kLanes>([&](int index) {
      const int i = index / kLanes, own = index % kLanes;
      dh[i][own] = sums[i / 2][own / 2][i % 2 * 2 + own % 2];
    });
  }

  BN_DEVICE void PullBack(int tile, int stage) {
    Lanes<Type> dh[kPackets];
    TimesTransposedWeights(stage, dh);
    const auto affine = AffineTable{plan_.affine, plan_.slice_inputs}.OfPacket<Type>(OwnPacket());
    Packet* const dx = dx_ + int64_t{tile * plan_.tile_rows + row_} * x_packets_;
    const int rows = x_packets_ ? RowsLeft(tile) - row_ : 0;
    const auto body = [&](const auto& norm, int i, Lanes<Type>& dz) BN_INLINE {
      Packet& slot = SlotOfX(stage, i);
      const Lanes<Type> x = Widen<Type>(slot);
      Packet h = Factors<Type>(norm.ActivatedPacket(norm.Normalised(x)));
      // Past the end, h may not be finite. As a select, this would become a branch.
      const uint32_t mask = (8 * i - rows) >> 31;
      for (uint32_t& word : h.words) word &= mask;
      slot = h;
      norm.PullBack(dz, [&]() BN_INLINE { return x; });
      AddGradients(norm, dz, x, sums_);
      StorePacket(dx + 8 * i * x_packets_, Narrow(norm.DirectTerm(dz)).words, CachePolicy::Keep(),
                  8 * i < rows);
    };
    ForEachPacket(p_.problem.activation, affine, dh, body);
  }

  BN_DEVICE void AddWeightGradients(int stage) {
    const int first_row = row_warp_ * kRowsOfWarp;
    const int h = stage + first_row * plan_.x_pitch + column_warp_ * 4 * kPacketBytes +
                  Factor::InStrip(plan_.x_pitch);
    const int g = stage + plan_.dy + first_row * kPitch + Factor::InPanel(kPitch);
    Unrolled<kRowsOfWarp / Factor::kRows>([&](int step) {
      const int row = step * Factor::kRows;
      typename Factor::Strip strips[kStrips];
      Unrolled<kStrips>([&](int i) {
        strips[i] =
            Factor::LoadStrip(h + row * plan_.x_pitch + i * 16 * kBytesOf<Type>, plan_.x_pitch);
      });
      Unrolled<kGroups>([&](int group) {
        const auto panel =
            Factor::LoadPanel(g + row * kPitch + group * kGroupChannels * kBytesOf<Type>, kPitch);
        Unrolled<kStrips>(
            [&](int i) { Factor::MultiplyAdd(strips[i], panel, dweights_[i][group]); });
      });
    });
  }

  // The warps add their sums to a table in turn. Each input has a row, which ends in its two sums.
  BN_DEVICE void HandIn() {
    constexpr int kRowFloats = FloatsInRowOfTotals(kGroups);
    float* const table = &SharedAt<float>(0);
    ForEachLane<Type>([&](int lane) {
      sums_[lane] = {SumOverQuads(sums_[lane].dz), SumOverQuads(sums_[lane].dz_times_deviation)};
    });
#pragma unroll 1
    for (int turn = 0; turn < plan_.row_warps; ++turn) {
      SyncBlock();
      if (turn != row_warp_) continue;
      const auto add = [&](int input, int column, float first, float second) {
        float* const entry = table + (column_warp_ * kWarpInputs + input) * kRowFloats + column;
        Pair<float>& pair = *reinterpret_cast<Pair<float>*>(entry);
        const Pair<float> before = turn ? pair : Pair<float>{};
        pair = {before.first + first, before.second + second};
      };
      Unrolled<kStrips * kGroups>([&](int index) {
        const int i = index / kGroups, group = index % kGroups;
        Factor::ForEachPair(dweights_[i][group], [&](int half, int channel, float a, float b) {
          add(16 * i + Factor::ColumnOfStrip(half), group * kGroupChannels + channel, a, b);
        });
      });
      if (LaneIndex() >= 4) continue;
      ForEachLane<Type>([&](int lane) {
        add(LaneIndex() * kLanes + lane, kChannels, sums_[lane].dz_times_deviation, sums_[lane].dz);
      });
    }
    SyncBlock();

    const Problem& problem = p_.problem;
    float* const part = static_cast<float*>(p_.buffers.workspace.data) +
                        int64_t{row_block_} * problem.gradient_floats();
    const int left = problem.inputs - first_input_;
    const int inputs = left < plan_.slice_inputs ? left : plan_.slice_inputs;
#pragma unroll 4
    for (int i = 4 * ThreadIndex(); i < inputs * kChannels; i += 4 * BlockThreads()) {
      const int input = i / kChannels, channel = i % kChannels;
      if (channel >= problem.channels) continue;
      *reinterpret_cast<Packet*>(part + (first_input_ + input) * problem.channels + channel) =
          *reinterpret_cast<const Packet*>(table + input * kRowFloats + channel);
    }
    if (ThreadIndex() >= inputs) return;
    Unrolled<2>([&](int i) {
      part[(problem.channels + i) * problem.inputs + first_input_ + ThreadIndex()] =
          table[ThreadIndex() * kRowFloats + kChannels + i];
    });
  }

  const Parameters& p_;
  const Plan& plan_;
  int row_block_;
  int first_input_;
  int row_warp_;
  int column_warp_;
  int row_;  // The thread's first in a tile.
  const Packet* x_;
  Packet* dx_;
  int x_packets_;  // In a row of its piece, or 0 past the last input.
  Lanes<Type, GradientSums> sums_{};
  float dweights_[kStrips][kGroups][4][4] = {};
};

template <typename Type, int kGroups>
BN_KERNEL(MostWarps(kBytesOf<Type>, kGroups) * kWarpThreads)
void ProjectionBackward(BN_PARAMETER Parameters p) {
  Block<Type, kGroups>(p).Run();
}

BN_KERNEL(kTotalThreads) void ProjectionSums(BN_PARAMETER Parameters p) {
  const Problem& problem = p.problem;
  const Buffers& b = p.buffers;
  const auto store = [&](int entry, Four total) {
    const int input = 4 * entry - problem.inputs * problem.channels;
    float* target = b.dweights + 4 * entry;
    if (input >= problem.inputs) {
      target = b.dbias + input - problem.inputs;
    } else if (input >= 0) {
      target = b.dscale + input;
      Unrolled<4>(
          [&](int i) { total.values[i] *= InverseDeviation(b.var[input + i], problem.epsilon); });
    }
    *reinterpret_cast<Four*>(target) = total;
  };
  ForEachTotal<Four>(b.workspace, p.plan.row_blocks, problem.gradient_floats() / 4, store);
}

constexpr auto kKernelOf = [](auto type, auto groups) -> void (*)(Parameters) {
  return ProjectionBackward<decltype(type), decltype(groups)::value>;
};

}  // namespace

void LoadBackwardKernels() {
  OncePerDevice([](const DeviceLimits& device) {
    LoadEach(kKernelOf, device);
    LoadKernel(ProjectionSums, device);
  });
}

void Backward(const Problem& problem, const Plan& plan, const Buffers& buffers, void* stream) {
  LoadBackwardKernels();
  const Parameters p{problem, buffers, plan};
  Launch(KernelFor(kKernelOf, problem.type, problem.groups()), p, plan.grid(), stream);
  Launch(ProjectionSums, p, GridForTotals<Four>(plan.row_blocks, problem.gradient_floats() / 4),
         stream);
}

}  // namespace bn::cuda::projection
