// Passes summaries between the blocks of a team, through the workspace.
//
// A message is one packet, written and read atomically, with a *stamp* bit that flips whenever its
// box is used again. A reader polls for the stamp, so it needs no fence and no barrier, and waits
// for no other team. The one grid barrier only tells it that the dirty boxes have been emptied.
#pragma once

#include <cstring>

#include "cuda/common/packet.cuh"
#include "cuda/planner/tiling.h"

namespace bn::cuda {

class Mail {
  // A summary fills the end of a message. One that fills all of it starts with a count, whose sign
  // bit is free.
  static constexpr uint32_t kStampBit = 1u << 31;

 public:
  BN_DEVICE Mail(const Tiling& tiling, void* workspace)
      : tiling_(tiling), boxes_(static_cast<Packet*>(workspace)) {}

  // Every thread of the grid calls these two once, before it receives. Emptying comes before the
  // kernel's first loads, because its fence would wait for them.
  BN_DEVICE void Empty() {
    const int rank = RankInTeam(tiling_, BlockIndex());
    if (ThreadIndex() < tiling_.slice_channels.value()) {
      const Packet empty{};
      StoreAtomically(Box(0, rank, ThreadIndex()), empty.words);
      if (!tiling_.relays()) {
        StoreAtomically(Box(1, rank, ThreadIndex()), empty.words);
      } else if (rank == 0) {
        StoreAtomically(Box(0, tiling_.team_size, ThreadIndex()), empty.words);
      }
    }
    barrier_.Arrive();
  }
  BN_DEVICE void AwaitEmptied() { barrier_.Wait(); }

  template <typename Summary>
  BN_DEVICE void Send(int round, int sender, int channel, const Summary& summary) const {
    Packet message{};
    memcpy(BodyOf<Summary>(message), &summary, sizeof(Summary));
    message.words[0] |= Stamp(round);
    StoreAtomically(Box(round, sender, channel), message.words);
  }

  // Waits for senders first, first + stride, ..., `kCount` in all. Those from `end` on give zeros.
  template <int kCount, typename Summary>
  BN_DEVICE void Receive(int round, int first, int stride, int end, int channel,
                         Summary (&summaries)[kCount]) const {
    const uint32_t stamp = Stamp(round);
    const Packet* box = Box(round, first, channel);
    const int distance = stride * tiling_.slice_channels.value();
    Packet messages[kCount] = {};
    Unrolled<kCount>([&](int i) {
      messages[i].words[0] = first + i * stride < end ? stamp ^ kStampBit : stamp;
    });
    const auto is_missing = [&](int i) { return (messages[i].words[0] & kStampBit) != stamp; };
    Poll([&] {
      Unrolled<kCount>(
          [&](int i) { LoadAtomically(box + i * distance, messages[i].words, is_missing(i)); });
      bool complete = true;
      Unrolled<kCount>([&](int i) { complete &= !is_missing(i); });
      return complete;
    });
    Unrolled<kCount>([&](int i) {
      messages[i].words[0] &= ~kStampBit;
      memcpy(&summaries[i], BodyOf<Summary>(messages[i]), sizeof(Summary));
    });
  }

 private:
  template <typename Summary>
  static BN_DEVICE uint32_t* BodyOf(Packet& message) {
    return message.words + (sizeof(Packet) - sizeof(Summary)) / sizeof(uint32_t);
  }

  BN_DEVICE uint32_t Stamp(int round) const {
    const int uses = tiling_.relays() ? round : round >> 1;
    return uses & 1 ? 0 : kStampBit;
  }

  // See `Tiling::boxes_per_channel`.
  BN_DEVICE Packet* Box(int round, int sender, int channel) const {
    const int set = tiling_.relays() ? 0 : round & 1;
    const int row = TeamOf(tiling_, BlockIndex()) * tiling_.boxes_per_channel() +
                    set * tiling_.team_size + sender;
    return boxes_ + (row * tiling_.slice_channels.value() + channel);
  }

  const Tiling& tiling_;
  Packet* boxes_;
  GridBarrier barrier_;
};

}  // namespace bn::cuda
