// A thread's eight lanes of a float32 tensor fill one sector of memory. So that no access takes
// half of one, two neighbours move the first's sector together, and then the second's.
#pragma once

#include "cuda/linear/block.cuh"

namespace bn::cuda::linear {

class Partners {
 public:
  // For threads that start at `channel`, of so many `channels`.
  BN_DEVICE Partners(int channel, int channels)
      : is_second_(LaneIndex() & 1), left_(channels - channel + is_second_ * kLanes) {}

  BN_DEVICE bool is_second() const { return is_second_; }
  BN_DEVICE bool Exists(int partner) const { return partner * kLanes < left_; }
  // From the thread's own first element to those that it moves for one of the two.
  BN_DEVICE int Distance(int partner) const { return partner * kLanes - is_second_ * kLanes / 2; }

  // Turns the thread's own packets into those that it moves, and back. The whole warp must call it.
  BN_DEVICE void Exchange(Packet (&packets)[2]) const {
    Unrolled<4>([&](int i) {
      uint32_t &first = packets[0].words[i], &second = packets[1].words[i];
      const uint32_t theirs = SwapInWarp(is_second_ ? first : second, 1);
      first = is_second_ ? theirs : first;
      second = is_second_ ? second : theirs;
    });
  }

  // Wide packets still need their `Exchange`.
  BN_DEVICE void Load(const void* tensor, int64_t element, bool wide, Packet (&packets)[2],
                      CachePolicy policy, bool has_row) const {
    if (!wide) {
      return LoadPacket(static_cast<const uint16_t*>(tensor) + element, packets[0].words, policy,
                        has_row && Exists(is_second_));
    }
    Unrolled<2>([&](int i) {
      LoadPacket(static_cast<const float*>(tensor) + element + Distance(i), packets[i].words,
                 policy, has_row && Exists(i));
    });
  }

  // Like `StoreLanes`.
  template <typename Type>
  BN_DEVICE void Store(void* tensor, int64_t element, bool wide, const Lanes<Type>& lanes,
                       CachePolicy policy, bool has_row) const {
    if (!wide)
      return StoreLanes(tensor, element, false, lanes, policy, has_row && Exists(is_second_));
    Packet packets[2];
    Unrolled<kLanes>(
        [&](int lane) { packets[lane / 4].words[lane % 4] = BitsOfFloat(lanes[lane]); });
    Exchange(packets);
    Unrolled<2>([&](int i) {
      StorePacket(static_cast<float*>(tensor) + element + Distance(i), packets[i].words, policy,
                  has_row && Exists(i));
    });
  }

 private:
  bool is_second_;
  int left_;
};

}  // namespace bn::cuda::linear
