// Which thread touches which element. Shared by the planner, the kernels and the planner's tests.
//
// A *slice* is a range of channels in one group. In memory it is a series of equally spaced *runs*,
// one per `outer` index. A *team* of blocks takes one slice per *round*, and walks it in *steps*.
// In each step a thread handles one 16-byte *packet*, whose elements are its *lanes*. A lane keeps
// its channel for the whole slice, so sums and coefficients stay in registers.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define BN_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define BN_HOST_DEVICE inline
#endif

namespace bn::cuda {

inline constexpr int kPacketBytes = 16;
inline constexpr int kMaxThreads = 512;

// Steps that a thread keeps in flight. A multiprocessor needs about 40 KB under way to fill the
// memory bus, and only the forward reduction reads a single tensor and writes none.
inline constexpr int kDepth = 4;
inline constexpr int kMomentsDepth = 8;

// Division of values below 2^31 by a fixed divisor, as a multiplication and a shift.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int divisor) : divisor_(divisor) {
    while ((int64_t{1} << shift_) < divisor) ++shift_;
    multiplier_ = static_cast<uint32_t>((((uint64_t{1} << shift_) - divisor) << 32) / divisor + 1);
  }

  BN_HOST_DEVICE int value() const { return divisor_; }
  BN_HOST_DEVICE int Quotient(int n) const {
    const auto high = static_cast<uint32_t>(uint64_t{multiplier_} * static_cast<uint32_t>(n) >> 32);
    return static_cast<int>((high + static_cast<uint32_t>(n)) >> shift_);
  }
  BN_HOST_DEVICE int Remainder(int n) const { return n - Quotient(n) * divisor_; }

 private:
  int divisor_ = 1;
  int shift_ = 0;
  uint32_t multiplier_ = 1;
};

// A *granule* is what one memory access moves: a whole packet, or one element where alignment
// forbids that. A team covers `span` consecutive granules of its slice in one *move*, so a step is
// one move, or one move per lane.
struct Tiling {
  int64_t channels;
  int64_t slices_per_group;
  int64_t slices;
  int64_t group_elements;
  int64_t slice_width;     // Elements between the starts of neighbouring slices.
  int64_t run_stride;      // Elements between the starts of neighbouring runs.
  int64_t run_granules;    // In a full slice. A group's last slice may be narrower.
  int64_t slice_granules;  // Likewise.
  int granule;             // In elements.

  // The lanes of a block form a row-major array [any, slice_channels, repeats].
  Divisor slice_channels;
  Divisor repeats;
  int active_threads;

  int team_size;
  Divisor teams;
  int64_t rounds;
  int64_t span;
  int moves;
  int steps;

  // What one move does to a thread's place, unless it also crosses the start of a run.
  int64_t move_elements;
  int64_t move_run_granules;
  int64_t gap_elements;

  int64_t mask_group_elements;
  int64_t mask_run_elements;
  int64_t mask_move_elements;
};

// One thread's part of one slice.
struct Share {
  int64_t slice_start;    // The slice's first element.
  int64_t first_channel;  // The slice's first index into per-channel values.
  int64_t mask_start;
  int64_t first_granule;  // Of move 0, counted within the slice.
  int channels;           // Zero if the team has no slice in this round.
  int moves;              // Moves below this touch memory.
};

BN_HOST_DEVICE int TeamOf(const Tiling& tiling, int block) { return tiling.teams.Remainder(block); }

BN_HOST_DEVICE int RankInTeam(const Tiling& tiling, int block) {
  return tiling.teams.Quotient(block);
}

// A lane's index among all the lanes of its block.
BN_HOST_DEVICE int LaneIndex(const Tiling& tiling, int thread, int lane) {
  return tiling.granule == 1 ? lane * tiling.active_threads + thread
                             : thread * tiling.granule + lane;
}

BN_HOST_DEVICE int ChannelOf(const Tiling& tiling, int lane_index) {
  return tiling.slice_channels.Remainder(tiling.repeats.Quotient(lane_index));
}

// Move 0 is the end of the slice: the kernel that produced x left that part in the L2 cache.
BN_HOST_DEVICE Share ShareOf(const Tiling& tiling, int64_t round, int block, int thread) {
  const int64_t slice = round * tiling.teams.value() + TeamOf(tiling, block);
  const int64_t group = slice / tiling.slices_per_group;
  const int64_t slice_in_group = slice - group * tiling.slices_per_group;
  const int width = tiling.slice_channels.value();
  const int64_t channels_left = tiling.channels - slice_in_group * width;

  Share share;
  share.slice_start = group * tiling.group_elements + slice_in_group * tiling.slice_width;
  share.first_channel = group * tiling.channels + slice_in_group * width;
  share.mask_start = group * tiling.mask_group_elements;
  share.first_granule = tiling.slice_granules - tiling.span +
                        RankInTeam(tiling, block) * tiling.active_threads + thread;
  share.channels = channels_left < width ? static_cast<int>(channels_left) : width;
  if (slice >= tiling.slices) share.channels = 0;

  const bool last_move_outside = share.first_granule < (tiling.moves - 1) * tiling.span;
  const bool active = thread < tiling.active_threads &&
                      ChannelOf(tiling, LaneIndex(tiling, thread, 0)) < share.channels;
  share.moves = active ? tiling.moves - last_move_outside : 0;
  return share;
}

// A thread's place in x at one move. It goes from move to move without dividing.
class Cursor {
 public:
  BN_HOST_DEVICE Cursor(const Tiling& tiling, const Share& share, int move) {
    const int64_t granule = share.first_granule - move * tiling.span;
    // Rounded down, because a walk may start in front of the slice and move into it.
    const int64_t magnitude = granule < 0 ? tiling.run_granules - 1 - granule : granule;
    const int64_t run = (granule < 0 ? -1 : 1) * (magnitude / tiling.run_granules);
    place_in_run_ = granule - run * tiling.run_granules;
    const int64_t column = place_in_run_ * tiling.granule;
    element_ = share.slice_start + run * tiling.run_stride + column;
    const bool one_channel = tiling.slice_channels.value() == 1;
    mask_element_ = share.mask_start + run * tiling.mask_run_elements +
                    (one_channel ? column : tiling.repeats.Remainder(static_cast<int>(column)));
  }

  BN_HOST_DEVICE int64_t element() const { return element_; }
  BN_HOST_DEVICE int64_t mask_element() const { return mask_element_; }

  BN_HOST_DEVICE void ToNextMove(const Tiling& tiling) {
    element_ -= tiling.move_elements;
    mask_element_ -= tiling.mask_move_elements;
    place_in_run_ -= tiling.move_run_granules;
    if (place_in_run_ < 0) {
      place_in_run_ += tiling.run_granules;
      element_ -= tiling.gap_elements;
    }
  }

  BN_HOST_DEVICE void ToPreviousMove(const Tiling& tiling) {
    element_ += tiling.move_elements;
    mask_element_ += tiling.mask_move_elements;
    place_in_run_ += tiling.move_run_granules;
    if (place_in_run_ >= tiling.run_granules) {
      place_in_run_ -= tiling.run_granules;
      element_ += tiling.gap_elements;
    }
  }

 private:
  int64_t element_;
  int64_t mask_element_;
  int64_t place_in_run_;
};

// How a block uses its shared memory. A *slot* holds one step's packets of the tensors that both
// phases read. The first steps keep a slot each; later ones pass through a ring, where the last
// few are still found by the second phase.
struct Staging {
  int pinned_steps;
  int first_step_left_in_ring;
  int prefetch_steps;  // Requested into L2 before a team's barrier, to keep the bus busy.
  int hints;

  // Byte offsets. Slots start at zero.
  int scratch;  // A ring for one more tensor, and the space of reductions between the phases.
  int gate_ring;
  int channel_table;
  int bytes;
};

}  // namespace bn::cuda
