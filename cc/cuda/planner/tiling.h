// Which thread touches which element. Shared by the planner, the kernels and the planner's tests.
//
// A *slice* is a range of channels in one group. In memory it is a series of equally spaced *runs*,
// one per `outer` index. A *team* of blocks takes one slice per *round*, and walks it in *steps*.
// In each step a thread handles a few 16-byte *packets*, whose elements are its *lanes*. A lane
// keeps its channel for the whole slice, so sums and coefficients stay in registers.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/common/basics.h"

namespace bn::cuda {

// The summaries of its team that a thread fetches in one trip to L2. More would spill registers.
inline constexpr int kMessagesPerThread = 5;

// The aligned pieces in which the gate and the mask are fetched.
using GateWord = uint32_t;
using MaskWord = uint64_t;

// How a thread reaches its elements. Each has its own kernels, because the cheaper ones would be
// bound by their address arithmetic if they paid for the general case.
enum class Access {
  kRows,            // Channels last: every move covers whole rows of the slice.
  kMaskedRows,      // The same, but some rows do not count.
  kPackets,         // Whole packets in any arrangement.
  kPartialPackets,  // Some lanes do not count: they are masked, or overhang a plane of odd size.
  kElements,        // One element at a time, where sizes or addresses forbid packets.
};

inline constexpr Access kAccesses[] = {Access::kRows, Access::kMaskedRows, Access::kPackets,
                                       Access::kPartialPackets, Access::kElements};

BN_HOST_DEVICE constexpr bool IsRows(Access access) {
  return access == Access::kRows || access == Access::kMaskedRows;
}

enum class Direction { kForward, kBackward };

// What a kernel is compiled for.
struct Resources {
  int max_threads;
  // A turn of the loop has about 200 cycles of latency whatever it moves, so few warps keep up
  // with memory only by moving several packets in each.
  int packets_per_step;
  // Steps in flight in each phase. A multiprocessor needs about 40 KB under way to fill the bus.
  int first_depth;
  int second_depth;
  int stash_steps;    // Kept in registers between the phases.
  int trade_packets;  // Each thread's room for handing summaries to other threads.
};

BN_HOST_DEVICE constexpr Resources ResourcesOf(Access access, Direction direction) {
  const bool forward = direction == Direction::kForward;
  // Half the threads have twice the registers each, and what they do not need holds data.
  if (IsRows(access))
    return forward ? Resources{256, 4, 4, 2, 10, 8} : Resources{256, 2, 4, 4, 8, 4};
  if (forward && access != Access::kElements) return {512, 2, 4, 2, 0, 4};
  return {512, 1, 4, 4, 0, 4};
}

// A place in a slice, or the distance between two.
struct Offset {
  int64_t element;
  int64_t mask_element;
  int64_t granule_in_run;
};

// A *granule* is what one memory access moves: a packet, or an element. A team covers consecutive
// granules of its slice in one *move*, so a packet is one move, or one move per lane. Move 0 is the
// end of the slice, which the kernel that produced x left in the L2 cache.
struct Tiling {
  Access access;
  int granule;  // In elements.
  int64_t channels;
  int64_t group_elements;
  int64_t group_mask_elements;
  int64_t gate_bytes;
  int64_t mask_bytes;
  int64_t slice_width;  // Elements between the starts of neighbouring slices.
  int slices;
  Divisor slices_per_group;

  int64_t run_granules;       // In a full slice. A group's last slice may be narrower.
  Divisor short_run;          // The same, cut off above any team's size.
  int last_granule_elements;  // Of a run that starts on a packet boundary. May be zero or less.
  int64_t run_stride;
  int64_t run_mask_stride;
  int64_t gap;  // Elements between the end of a run and the start of the next.

  // The lanes of a block form a row-major array [any, slice_channels, repeats].
  Divisor slice_channels;
  Divisor repeats;
  int active_threads;
  Divisor masked_rows;  // How many a block has in one move, for that access.

  int team_size;
  Divisor teams;
  int rounds;
  int moves;
  int steps;
  int full_steps;         // Those in which every active thread has all its packets.
  int idle_in_last_move;  // The team's first threads, whose last move lies in front of the slice.

  Offset move;
  Offset first_move;  // Of the team's first thread, as is the next.
  Offset end_of_last_step;

  // How many of the slice's channels each block merges for its team.
  Divisor merged_channels;

  BN_HOST_DEVICE bool relays() const { return merged_channels.value() < slice_channels.value(); }

  // A team's mail has a box for each block, and one for the relayed total. Without that reply a
  // fast block may send the next round's summary while a slow one reads this round's, so there are
  // two sets.
  BN_HOST_DEVICE int boxes_per_channel() const { return relays() ? team_size + 1 : 2 * team_size; }
};

// One thread's part of one slice.
struct Share {
  int64_t slice_start;    // The slice's first element.
  int64_t first_channel;  // The slice's first index into per-channel values.
  int64_t mask_start;
  int index_in_team;
  int channels;  // Zero if the team has no slice in this round.
  int moves;     // Moves below this touch memory.
};

BN_HOST_DEVICE int TeamOf(const Tiling& tiling, int block) { return tiling.teams.Remainder(block); }

BN_HOST_DEVICE int RankInTeam(const Tiling& tiling, int block) {
  return tiling.teams.Quotient(block);
}

// The channel, within the slice, of a thread's lane.
BN_HOST_DEVICE int ChannelOf(const Tiling& tiling, int thread, int lane) {
  const int index = tiling.granule == 1 ? thread : thread * tiling.granule + lane;
  return tiling.slice_channels.Remainder(tiling.repeats.Quotient(index));
}

BN_HOST_DEVICE Share ShareOf(const Tiling& tiling, int round, int block, int thread) {
  const int slice = round * tiling.teams.value() + TeamOf(tiling, block);
  const int group = tiling.slices_per_group.Quotient(slice);
  const int64_t slice_in_group = tiling.slices_per_group.Remainder(slice);
  const int width = tiling.slice_channels.value();
  const int64_t channels_left = tiling.channels - slice_in_group * width;

  Share share;
  share.slice_start = group * tiling.group_elements + slice_in_group * tiling.slice_width;
  share.first_channel = group * tiling.channels + slice_in_group * width;
  share.mask_start = group * tiling.group_mask_elements;
  share.index_in_team = RankInTeam(tiling, block) * tiling.active_threads + thread;
  share.channels = channels_left < width ? static_cast<int>(channels_left) : width;
  if (slice >= tiling.slices) share.channels = 0;
  const bool active =
      thread < tiling.active_threads && ChannelOf(tiling, thread, 0) < share.channels;
  share.moves = active ? tiling.moves - (share.index_in_team < tiling.idle_in_last_move) : 0;
  return share;
}

// A thread's place in x at one move.
template <Access kAccess>
class Cursor {
  // Between rows, every move covers whole runs.
  static constexpr bool kCrossesRuns = !IsRows(kAccess);
  using Index = std::conditional_t<kAccess == Access::kElements, int64_t, int>;

 public:
  // `origin` is where the team's first thread is.
  BN_HOST_DEVICE Cursor(const Tiling& tiling, const Share& share, const Offset& origin)
      : element_(share.slice_start + origin.element),
        mask_element_(share.mask_start + origin.mask_element),
        granule_in_run_(static_cast<Index>(origin.granule_in_run)) {
    const int runs = tiling.short_run.Quotient(share.index_in_team);
    const int granules = tiling.short_run.Remainder(share.index_in_team);
    const int column = granules * tiling.granule;
    const bool one_channel = tiling.slice_channels.value() == 1;
    Add(tiling,
        {runs * tiling.run_stride + column,
         runs * tiling.run_mask_stride + (one_channel ? column : tiling.repeats.Remainder(column)),
         granules});
  }

  BN_HOST_DEVICE int64_t element() const { return element_; }
  BN_HOST_DEVICE int64_t mask_element() const { return mask_element_; }

  // Runs that start off a packet boundary are covered by the aligned packets that overlap them.
  // This is one bit for each lane of the packet around `element` that belongs to the run.
  BN_HOST_DEVICE uint32_t LanesInRun(const Tiling& tiling, int lanes) const {
    const int skew = static_cast<int>(element_) & (lanes - 1);
    const Index later = static_cast<Index>(tiling.run_granules) - 1 - granule_in_run_;
    const int end = tiling.last_granule_elements + skew + (later < 2 ? later : 2) * lanes;
    const uint32_t before_end = (1u << (end < 0 ? 0 : end < lanes ? end : lanes)) - 1;
    return granule_in_run_ == 0 ? before_end >> skew << skew : before_end;
  }

  BN_HOST_DEVICE void ToPreviousMove(const Tiling& tiling) { Add(tiling, tiling.move); }

  BN_HOST_DEVICE void ToNextMove(const Tiling& tiling) {
    element_ -= tiling.move.element;
    mask_element_ -= tiling.move.mask_element;
    granule_in_run_ -= static_cast<Index>(tiling.move.granule_in_run);
    if (!kCrossesRuns || granule_in_run_ >= 0) return;
    granule_in_run_ += static_cast<Index>(tiling.run_granules);
    element_ -= tiling.gap;
  }

 private:
  BN_HOST_DEVICE void Add(const Tiling& tiling, const Offset& distance) {
    element_ += distance.element;
    mask_element_ += distance.mask_element;
    granule_in_run_ += static_cast<Index>(distance.granule_in_run);
    if (!kCrossesRuns || granule_in_run_ < static_cast<Index>(tiling.run_granules)) return;
    granule_in_run_ -= static_cast<Index>(tiling.run_granules);
    element_ += tiling.gap;
  }

  int64_t element_;
  int64_t mask_element_;
  Index granule_in_run_;
};

// How a block keeps data between the phases. A *slot* of shared memory holds one step's packets of
// the tensors that both phases read. The first steps are pinned: each has a slot, and the very
// first are then *stashed* in registers, which frees their slots for others. Later steps pass
// through a ring, where the second phase still finds the last few. The rest are *spilled*, and read
// again.
struct Staging {
  int slots;
  bool stashes;
  int pinned_steps;
  int first_step_left_in_ring;
  int prefetch_steps;  // Requested into L2 while a team exchanges, to keep the bus busy.
  bool holds_gate;     // Whether later rounds touch the same cache lines of the gate.

  // Byte offsets. Slots start at zero.
  int scratch;     // A ring for one more tensor, and the space of reductions between the phases.
  int ring_bytes;  // Further rings follow that one, at this distance.
  int gate_ring;
  int branch_ring;
  int mask;  // A ring, or for masked rows a byte for each that the block meets in a round.
  int channel_table;
  int bytes;
};

}  // namespace bn::cuda
