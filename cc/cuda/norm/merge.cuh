// Merges summaries between the lanes and threads of a block, in a fixed order. All threads of the
// block must call these functions together.
#pragma once

#include "cuda/common/summaries.cuh"
#include "cuda/norm/variant.cuh"

namespace bn::cuda {

// How many summaries one thread merges between two barriers.
inline constexpr int kFanIn = 8;

// Neighbouring threads' lanes lie 8 entries apart, which would put them all in one bank.
BN_DEVICE int Swizzled(int index) { return index ^ (index >> 3 & 7); }

// A block's first `threads` threads as [parts, channels].
struct Role {
  BN_DEVICE Role(const Divisor& channels, int threads)
      : width(channels.value()),
        channel(channels.Remainder(ThreadIndex())),
        part(channels.Quotient(ThreadIndex())),
        parts(channels.Quotient(threads)) {}

  int width;
  int channel;
  int part;
  int parts;
};

// The lanes of a block of rows form [any, slice channels] as they are. Each role merges its part.
template <typename V, typename Summary>
BN_DEVICE Summary MergeRows(const Tiling& tiling, const Role& role,
                            const Lanes<typename V::Type, Summary>& lanes, Summary* scratch) {
  static_assert(V::kLanes * sizeof(Summary) <= V::kResources.trade_packets * kPacketBytes);
  SyncBlock();
  Unrolled<V::kLanes>(
      [&](int lane) { scratch[Swizzled(ThreadIndex() * V::kLanes + lane)] = lanes[lane]; });
  SyncBlock();
  const int end = role.part < role.parts ? tiling.active_threads * V::kLanes : 0;
  const auto load = [&](int index) { return scratch[Swizzled(index)]; };
  return MergeEvery<V::kLanes>(ThreadIndex(), role.parts * role.width, end, load, Summary{});
}

// A lane's index once the block's lanes are sorted into [any, slice channels].
template <typename V>
BN_DEVICE int SortedIndex(const Tiling& tiling, int lane) {
  const int lane_index =
      V::kPackets ? ThreadIndex() * V::kLanes + lane : lane * tiling.active_threads + ThreadIndex();
  const int plane = tiling.repeats.Quotient(lane_index);
  const int row = tiling.slice_channels.Quotient(plane) * tiling.repeats.value() +
                  tiling.repeats.Remainder(lane_index);
  return row * tiling.slice_channels.value() + tiling.slice_channels.Remainder(plane);
}

// Trades lanes until all of a thread's belong to the channel of its role, and merges them.
template <typename V, typename Summary>
BN_DEVICE Summary MergeLanes(const Tiling& tiling, const Lanes<typename V::Type, Summary>& lanes,
                             Summary* scratch) {
  if (tiling.slice_channels.value() == 1) return Summary::Merge(lanes.values);
  constexpr int kRoom = V::kResources.trade_packets * kPacketBytes / sizeof(Summary);
  constexpr int kLanesPerTrade = V::kLanes < kRoom ? V::kLanes : kRoom;
  const bool active = ThreadIndex() < tiling.active_threads;
  const int traded = kLanesPerTrade * tiling.active_threads;
  Summary sorted[V::kLanes] = {};
  Unrolled<V::kLanes / kLanesPerTrade>([&](int trade) {
    SyncBlock();
    Unrolled<V::kLanes>([&](int lane) {
      const int index = SortedIndex<V>(tiling, lane) - trade * traded;
      if (active && index >= 0 && index < traded) scratch[Swizzled(index)] = lanes[lane];
    });
    SyncBlock();
    if (!active) return;
    Unrolled<kLanesPerTrade>([&](int i) {
      sorted[trade * kLanesPerTrade + i] =
          scratch[Swizzled(i * tiling.active_threads + ThreadIndex())];
    });
  });
  return Summary::Merge(sorted);
}

template <typename Summary>
BN_DEVICE Summary MergeParts(const Role& role, int parts, Summary own, Summary* scratch) {
#pragma unroll 1
  while (parts > 1) {
    SyncBlock();
    scratch[ThreadIndex()] = own;
    SyncBlock();
    const int mergers = (parts + kFanIn - 1) / kFanIn;
    const auto load = [&](int part) { return scratch[part * role.width + role.channel]; };
    if (role.part < mergers)
      own = MergeEvery<kFanIn - 1>(role.part + mergers, mergers, parts, load, own);
    parts = mergers;
  }
  return own;
}

}  // namespace bn::cuda
