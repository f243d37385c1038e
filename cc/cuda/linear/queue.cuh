// A warp's way through its bands in the forward kernels, and how x comes to it.
#pragma once

#include "cuda/linear/block.cuh"
#include "cuda/linear/sheets.h"

namespace bn::cuda::linear {

struct SheetParameters {
  Problem problem;
  Buffers buffers;
  void* workspace;
  SheetPlan plan;
  Epilogue epilogue;
};

using SheetKernel = void (*)(SheetParameters);

// Blocks that share a tile of x are neighbours, and so read it together.
BN_DEVICE int FirstChannel(const SheetPlan& plan) {
  return BlockIndex() % plan.sheets * plan.columns;
}
BN_DEVICE int RowBlock(const SheetPlan& plan) { return BlockIndex() / plan.sheets; }

struct Band {
  int64_t first_row;
  int rows;  // May be negative.

  // Whether the thread's upper or lower row exists.
  BN_DEVICE bool Has(int half) const { return LaneIndex() / 4 + 8 * half < rows; }
};

// One that `kGoesBack` starts at the end of x, which the previous kernel left in L2.
template <bool kGoesBack>
class Bands {
 public:
  BN_DEVICE explicit Bands(const SheetPlan& plan) : plan_(plan) {
    const int warp = SameInWarp(WarpIndex());
    const int first = warp / kGroupWarps * plan.row_blocks + RowBlock(plan);
    tile_ = kGoesBack ? plan.tiles - 1 - first : first;
    row_ = warp % kGroupWarps * kBandRows;
  }

  BN_DEVICE bool Exists() const { return kGoesBack ? tile_ >= 0 : tile_ < plan_.tiles; }
  BN_DEVICE void ToNext() { tile_ += kGoesBack ? -plan_.tile_step : plan_.tile_step; }
  BN_DEVICE Band Get() const {
    const int rows = tile_ == plan_.tiles - 1 ? plan_.last_rows - row_ : kBandRows;
    return {int64_t{tile_} * kGroupRows + row_, Exists() ? rows < kBandRows ? rows : kBandRows : 0};
  }

 private:
  const SheetPlan& plan_;
  int tile_;
  int row_;
};

// Keeps the warp's next stretches under way, with zeros beyond x. A row's packets change places by
// its number, so that any eight rows lie in different banks.
template <bool kGoesBack>
class Queue {
 public:
  BN_DEVICE explicit Queue(const SheetParameters& p) : p_(p), bands_(p.plan) {
    const int lane = LaneIndex(), start = p.plan.queues + WarpIndex() * kQueueSlots * kSlotBytes;
    const auto place = [&](int row, int packet) {
      return KeptInRegister(start + row * kStretchBytes + (packet ^ row % 8) * kPacketBytes);
    };
    written_ = place(lane / 8, lane % 8);
    read_ = place(lane % 16, lane / 16);
    StartBand();
#pragma unroll 1
    for (int slot = 0; slot < kQueueSlots; ++slot) Fetch();
  }

  // As the left factors of four steps.
  BN_DEVICE void Take(uint32_t (&words)[4][4]) {
    AwaitCopies<kQueueSlots - 1>();
    SyncWarp();
    Unrolled<4>([&](int step) {
      LoadMatrices<false>(&SharedAt<char>(slot_ + (read_ ^ step * kStepBytes)), words[step]);
    });
    SyncWarp();
    Fetch();
  }

 private:
  BN_DEVICE void StartBand() {
    const Band band = bands_.Get();
    const int row = LaneIndex() / 8;
    rows_ = band.rows - row;
    byte_ = LaneIndex() % 8 * kPacketBytes;
    source_ = static_cast<const char*>(p_.buffers.x) +
              ((band.first_row + row) * p_.plan.row_bytes + byte_);
    stretches_left_ = p_.plan.stretches;
  }

  BN_DEVICE void Fetch() {
    const int row_bytes = p_.plan.row_bytes, rows = byte_ < row_bytes ? rows_ : 0;
    Unrolled<4>([&](int i) {
      const int row = 4 * i, place = (written_ ^ row % 8 * kPacketBytes) + row * kStretchBytes;
      StartPacketCopyOrZeros(&SharedAt<char>(slot_ + place), source_, row, row_bytes, row < rows);
    });
    CloseCopyBatch();
    slot_ = slot_ == (kQueueSlots - 1) * kSlotBytes ? 0 : slot_ + kSlotBytes;
    source_ += kStretchBytes;
    byte_ += kStretchBytes;
    if (--stretches_left_ > 0) return;
    bands_.ToNext();
    StartBand();
  }

  const SheetParameters& p_;
  Bands<kGoesBack> bands_;
  const char* source_;
  int rows_;
  int byte_;
  int stretches_left_;
  int slot_ = 0;
  int written_;
  int read_;
};

}  // namespace bn::cuda::linear
