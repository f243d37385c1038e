// A block's way through its tiles, and how x comes into the ring of stages.
#pragma once

#include "cuda/linear/input_norm.cuh"

namespace bn::cuda::linear {

// One of the block's tiles, in the stage that holds it.
class Tile {
 public:
  Tile() = default;
  BN_DEVICE Tile(const Plan& plan, const Seat& seat)
      : index_(plan.tile_step > 0 ? seat.row_block : plan.tiles - 1 - seat.row_block) {}

  BN_DEVICE bool Exists(const Plan& plan) const {
    return static_cast<uint32_t>(index_) < static_cast<uint32_t>(plan.tiles);
  }
  BN_DEVICE void ToNext(const Plan& plan) {
    index_ += plan.tile_step;
    stage_ = stage_ == plan.last_stage ? 0 : stage_ + plan.stage_bytes;
  }

  BN_DEVICE int stage() const { return stage_; }  // A byte offset.
  BN_DEVICE int64_t FirstRow(const Plan& plan) const { return int64_t{index_} * plan.tile_rows; }
  BN_DEVICE int Rows(const Plan& plan) const {
    return index_ == plan.tiles - 1 ? plan.last_rows : plan.tile_rows;
  }

 private:
  int index_ = -1;
  int stage_ = 0;
};

// Keeps `plan.ahead` tiles under way. `fetch(tile)` starts a thread's copies for one.
class Ring {
 public:
  template <typename Fetch>
  BN_DEVICE Ring(const Plan& plan, const Seat& seat, Fetch fetch) : next_(plan, seat) {
#pragma unroll 1
    for (int tile = 0; tile < plan.ahead; ++tile) FetchNext(plan, fetch);
  }

  template <typename Fetch>
  BN_DEVICE void FetchNext(const Plan& plan, Fetch fetch) {
    if (next_.Exists(plan)) fetch(next_);
    CloseCopyBatch();
    next_.ToNext(plan);
  }

  static BN_DEVICE void AwaitOldest(const Plan& plan) {
    plan.ahead > 2 ? AwaitCopies<2>() : plan.ahead == 2 ? AwaitCopies<1>() : AwaitCopies<0>();
  }

  // For a block whose threads all fetch, and are done with a tile when `use(tile)` returns.
  // `load(tile)` may change a thread's own packets.
  template <typename Fetch, typename Load, typename Use>
  BN_DEVICE void ForEachTile(const Plan& plan, const Seat& seat, Fetch fetch, Load load, Use use) {
#pragma unroll 1
    for (Tile tile(plan, seat); tile.Exists(plan); tile.ToNext(plan)) {
      AwaitOldest(plan);
      load(tile);
      SyncBlock();
      FetchNext(plan, fetch);
      use(tile);
    }
  }

 private:
  Tile next_;
};

// A thread's packets of x: the same one of every `plan.input_rows`-th row of a tile.
class InputShare {
 public:
  BN_DEVICE explicit InputShare(const Parameters& p) : p_(p) {
    const int row = p.plan.input_packets.Quotient(ThreadIndex());
    first_row_ = row < p.plan.input_rows ? row : p.plan.tile_rows;
    offset_ = row * p.plan.x_pitch + PacketInRow() * kPacketBytes;
  }

  BN_DEVICE int PacketInRow() const { return p_.plan.input_packets.Remainder(ThreadIndex()); }

  // Calls `visit(row, packet)` for those in the first `rows` rows.
  template <typename Visit>
  BN_DEVICE void ForEach(int stage, int rows, Visit visit) const {
    int offset = stage + offset_;
#pragma unroll 1
    for (int row = first_row_; row < rows; row += p_.plan.input_rows) {
      visit(row, SharedAt<Packet>(offset));
      offset += p_.plan.input_rows * p_.plan.x_pitch;
    }
  }

  // Fetches them. Rows past the end become zeros.
  BN_DEVICE void operator()(const Tile& tile) const {
    const Plan& plan = p_.plan;
    const int per_row = plan.input_packets.value();
    const int rows = tile.Rows(plan);
    const auto* x = static_cast<const Packet*>(p_.buffers.x);
    const Packet* source = x + tile.FirstRow(plan) * per_row + ThreadIndex();
    ForEach(tile.stage(), plan.tile_rows, [&](int row, Packet& slot) {
      StartPacketCopyOrZeros(&slot, source, row < rows);
      source += plan.input_rows * per_row;
    });
  }

  // Applies x's norm to them, once they have arrived.
  template <typename Type>
  BN_DEVICE void Normalise(const Tile& tile) const {
    if (!p_.buffers.input_gain) return;
    const InputNorm<Type> norm(p_.problem);
    const auto own = [&](int row) {
      const int input = row * p_.plan.depth + PacketInRow() * kLanesOf<Type>;
      const auto* packets = &SharedAt<Packet>(p_.plan.input_table + input * sizeof(float));
      return Widen<Type>(!kIsFloat<Type>, packets, packets + 1);
    };
    const Lanes<Type> centre = own(0), gain = own(1), shift = own(2);
    ForEach(tile.stage(), tile.Rows(p_.plan), [&](int, Packet& slot) {
      Packet x = slot;
      Unrolled<4>([&](int word) {
        x.words[word] = norm(x.words[word], [&](int half) {
          const int lane = word * kLanesOfWord<Type> + half;
          return Affine{centre[lane], gain[lane], shift[lane]};
        });
      });
      slot = x;
    });
  }

 private:
  const Parameters& p_;
  int first_row_;
  int offset_;
};

// Rows of centres, gains and shifts. A barrier must follow.
BN_DEVICE void FillInputTable(const Parameters& p) {
  if (!p.buffers.input_gain) return;
#pragma unroll 1
  for (int input = ThreadIndex(); input < p.problem.inputs; input += BlockThreads()) {
    float* const column = &SharedAt<float>(p.plan.input_table) + input;
    const Affine own = InputAffine(p.buffers, input);
    column[0] = own.mean;
    column[p.plan.depth] = own.gain;
    column[2 * p.plan.depth] = own.bias;
  }
}

// A packet of ones follows each row of x. Forward it meets zero weights, and backward it sums x.
template <typename Type>
BN_DEVICE void AppendOnes(const Parameters& p) {
  const Plan& plan = p.plan;
  const float ones[] = {1, 1};
  const uint32_t word = Type::Narrow(ones);
#pragma unroll 1
  for (int stage = 0; stage <= plan.last_stage; stage += plan.stage_bytes) {
#pragma unroll 1
    for (int row = ThreadIndex(); row < plan.tile_rows; row += BlockThreads()) {
      const int offset = row * plan.x_pitch + p.problem.inputs * kBytesOf<Type>;
      SharedAt<Packet>(stage + offset) = {{word, word, word, word}};
    }
  }
}

}  // namespace bn::cuda::linear
