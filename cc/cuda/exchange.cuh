// Moves per-channel values between lanes, threads and blocks. Every merge has a fixed order.
//
// Thread c of a block *leads* channel c of the slice: reductions end there, and coefficients start
// there. All threads of a block must call these functions together.
#pragma once

#include "cuda/packet.cuh"
#include "cuda/tiling.h"

namespace bn::cuda {

// How many summaries one thread merges between two barriers.
inline constexpr int kFanIn = 8;

// Neighbouring threads' lanes lie 8 entries apart, which would put them all in one bank.
BN_DEVICE int Swizzled(int index) { return index ^ (index >> 3 & 7); }

// The threads of a block as [parts, slice channels]. Those beyond the last whole part idle.
struct Role {
  explicit BN_DEVICE Role(const Tiling& tiling)
      : width(tiling.slice_channels.value()),
        channel(tiling.slice_channels.Remainder(ThreadIndex())),
        part(tiling.slice_channels.Quotient(ThreadIndex())),
        parts(tiling.slice_channels.Quotient(BlockThreads())) {}

  int width;
  int channel;
  int part;
  int parts;
};

// Merges entries first, first + stride, ... below end. Loads come first, to overlap each other.
template <typename Summary, typename Load>
BN_DEVICE void MergeEvery(int first, int stride, int end, Load load, Summary& total) {
#pragma unroll 1
  for (; first < end; first += kFanIn * stride) {
    Summary batch[kFanIn];
    Unrolled<kFanIn>(
        [&](int i) { batch[i] = first + i * stride < end ? load(first + i * stride) : Summary{}; });
    Unrolled<kFanIn>([&](int i) { total.Merge(batch[i]); });
    total.Settle();
  }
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
    if (role.part < mergers) MergeEvery(role.part + mergers, mergers, parts, load, own);
    parts = mergers;
  }
  return own;
}

template <typename Type, typename Summary>
BN_DEVICE Summary MergeLanes(const Tiling& tiling, const Role& role,
                             const Lanes<Type, Summary>& lanes, Summary* scratch) {
  const int block_lanes = tiling.active_threads * kLanesOf<Type>;
  const int capacity = BlockThreads() * static_cast<int>(kDepth * kPacketBytes / sizeof(Summary));
  const int repeats = tiling.repeats.value();
  Summary total{};
  int entry = role.part;  // Among the lanes of this thread's channel.
#pragma unroll 1
  for (int begin = 0; begin < block_lanes; begin += capacity) {
    const int end = begin + capacity < block_lanes ? begin + capacity : block_lanes;
    SyncBlock();
    if (ThreadIndex() < tiling.active_threads) {
      ForEachLane<Type>([&](int lane) {
        const int index = LaneIndex(tiling, ThreadIndex(), lane);
        if (index >= begin && index < end) scratch[Swizzled(index - begin)] = lanes[lane];
      });
    }
    SyncBlock();
#pragma unroll 1
    for (; role.part < role.parts; entry += role.parts) {
      const int row = tiling.repeats.Quotient(entry);
      const int index = entry + (row * (role.width - 1) + role.channel) * repeats;
      if (index >= end) break;
      total.Merge(scratch[Swizzled(index - begin)]);
    }
  }
  total.Settle();
  return MergeParts(role, role.parts, total, scratch);
}

// Every block merges its whole team's summaries itself, which saves a second barrier.
template <typename Summary>
BN_DEVICE Summary MergeTeam(const Tiling& tiling, const Role& role, int64_t round, Summary own,
                            bool wanted, Summary* workspace, Summary* scratch) {
  const int first_block =
      (round & 1) * GridBlocks() + TeamOf(tiling, BlockIndex()) * tiling.team_size;
  Summary* posted = workspace + first_block * role.width + role.channel;
  if (role.part == 0) posted[RankInTeam(tiling, BlockIndex()) * role.width] = own;
  SyncGrid();
  if (!wanted) return own;
  const int needed = (tiling.team_size + kFanIn - 1) / kFanIn;
  const int parts = needed < role.parts ? needed : role.parts;
  const auto load = [&](int rank) { return LoadFromL2(posted + rank * role.width); };
  Summary total{};
  if (role.part < parts) MergeEvery(role.part, parts, tiling.team_size, load, total);
  return MergeParts(role, parts, total, scratch);
}

// Reduces the lanes of a whole team. The result is valid in the leaders of blocks that want it.
template <typename Type, typename Summary>
BN_DEVICE Summary ReduceSlice(const Tiling& tiling, const Staging& staging, int64_t round,
                              const Lanes<Type, Summary>& lanes, bool wanted, void* workspace) {
  auto* scratch = reinterpret_cast<Summary*>(SharedMemory() + staging.scratch);
  const Role role(tiling);
  Summary total = MergeLanes<Type>(tiling, role, lanes, scratch);
  if (tiling.team_size > 1) {
    total =
        MergeTeam(tiling, role, round, total, wanted, static_cast<Summary*>(workspace), scratch);
  }
  SyncBlock();  // The scratch space becomes a ring again.
  return total;
}

// Hands each leader's value to the lanes of its channel.
template <typename Type, typename Value>
BN_DEVICE Lanes<Type, Value> Broadcast(const Tiling& tiling, const Staging& staging,
                                       const Value& own) {
  static_assert(sizeof(Value) <= kPacketBytes);
  auto* table = reinterpret_cast<Value*>(SharedMemory() + staging.channel_table);
  SyncBlock();
  if (ThreadIndex() < tiling.slice_channels.value()) table[Swizzled(ThreadIndex())] = own;
  SyncBlock();
  Lanes<Type, Value> lanes;
  ForEachLane<Type>([&](int lane) {
    lanes[lane] = table[Swizzled(ChannelOf(tiling, LaneIndex(tiling, ThreadIndex(), lane)))];
  });
  return lanes;
}

}  // namespace bn::cuda
