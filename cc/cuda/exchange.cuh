// Moves per-channel values between lanes, threads and blocks. Every merge has a fixed order.
//
// Thread c of a block *leads* channel c of the slice: reductions end there, and coefficients start
// there. All threads of a block must call these functions together.
#pragma once

#include "cuda/variant.cuh"

namespace bn::cuda {

// How many summaries one thread merges between two barriers.
inline constexpr int kFanIn = 8;

// Neighbouring threads' lanes lie 8 entries apart, which would put them all in one bank.
BN_DEVICE int Swizzled(int index) { return index ^ (index >> 3 & 7); }

// A block's first `threads` threads as [parts, slice channels].
struct Role {
  BN_DEVICE Role(const Tiling& tiling, int threads)
      : width(tiling.slice_channels.value()),
        channel(tiling.slice_channels.Remainder(ThreadIndex())),
        part(tiling.slice_channels.Quotient(ThreadIndex())),
        parts(tiling.slice_channels.Quotient(threads)) {}

  int width;
  int channel;
  int part;
  int parts;
};

// Merges entries first, first + stride, ... below end into `own`, `kLoads` at a time.
template <int kLoads, typename Summary, typename Load>
BN_DEVICE Summary MergeEvery(int first, int stride, int end, Load load, Summary own) {
#pragma unroll 1
  for (; first < end; first += kLoads * stride) {
    Summary batch[kLoads + 1] = {own};
    Unrolled<kLoads>([&](int i) {
      if (first + i * stride < end) batch[i + 1] = load(first + i * stride);
    });
    own = Summary::Merge(batch);
  }
  return own;
}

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

// Reduces the lanes of a whole team, and runs `meanwhile` while it waits for the other blocks.
// Each block that wants the result merges the team's summaries itself, which saves a barrier.
template <typename V, typename Summary, typename Meanwhile>
BN_DEVICE Summary ReduceSlice(const Tiling& tiling, const Staging& staging, int round,
                              const Lanes<typename V::Type, Summary>& lanes, bool wanted,
                              void* workspace, Meanwhile meanwhile) {
  // Each batch of loads costs a trip to L2; nine take a team of 132 in two.
  constexpr int kLoadsFromTeam = 9;
  auto* scratch = reinterpret_cast<Summary*>(SharedMemory() + staging.scratch);
  const Role role(tiling, V::kRows ? BlockThreads() : tiling.active_threads);
  Summary total;
  if constexpr (V::kRows) {
    total = MergeRows<V>(tiling, role, lanes, scratch);
  } else {
    total = MergeLanes<V>(tiling, lanes, scratch);
  }
  total = MergeParts(role, role.parts, total, scratch);
  if (tiling.team_size > 1) {
    const int team = (round & 1) * tiling.teams.value() + TeamOf(tiling, BlockIndex());
    auto* posted =
        static_cast<Summary*>(workspace) + (team * tiling.team_size * role.width + role.channel);
    if (role.part == 0) posted[RankInTeam(tiling, BlockIndex()) * role.width] = total;
    SyncGrid(meanwhile);
    if (wanted) {
      const int needed = (tiling.team_size + kLoadsFromTeam - 1) / kLoadsFromTeam;
      const int parts = needed < role.parts ? needed : role.parts;
      const int end = role.part < parts ? tiling.team_size : 0;
      const auto load = [&](int rank) { return LoadFromL2(posted + rank * role.width); };
      total = MergeEvery<kLoadsFromTeam>(role.part, parts, end, load, Summary{});
      total = MergeParts(role, parts, total, scratch);
    }
  }
  SyncBlock();  // The scratch space becomes a ring again.
  return total;
}

// Hands each leader's value to the lanes of its channel.
template <typename V, typename Value>
BN_DEVICE Lanes<typename V::Type, Value> Broadcast(const Tiling& tiling, const Staging& staging,
                                                   const Value& own) {
  static_assert(sizeof(Value) <= kPacketBytes);
  auto* table = reinterpret_cast<Value*>(SharedMemory() + staging.channel_table);
  SyncBlock();
  if (ThreadIndex() < tiling.slice_channels.value()) table[Swizzled(ThreadIndex())] = own;
  SyncBlock();
  Lanes<typename V::Type, Value> lanes;
  Unrolled<V::kLanes>([&](int lane) {
    const int in_row = tiling.slice_channels.Remainder(ThreadIndex() * V::kLanes + lane);
    lanes[lane] = table[Swizzled(V::kRows ? in_row : ChannelOf(tiling, ThreadIndex(), lane))];
  });
  return lanes;
}

}  // namespace bn::cuda
