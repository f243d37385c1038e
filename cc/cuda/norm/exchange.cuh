// Turns the lanes of a team into one value for each channel, and hands values back to the lanes.
//
// Thread c of a block *leads* channel c of the slice: reductions end there, and coefficients start
// there. All threads of a block must call these functions together.
#pragma once

#include "cuda/norm/mail.cuh"
#include "cuda/norm/merge.cuh"

namespace bn::cuda {

// Merges the leaders' summaries over a team, and runs `meanwhile` while they travel. Either each
// block merges all channels for itself, or it merges a few and relays their totals to the others.
template <typename Summary, typename Meanwhile>
BN_DEVICE Summary MergeTeam(const Tiling& tiling, Mail& mail, int round, const Summary& own,
                            Summary* scratch, Meanwhile meanwhile) {
  const int rank = RankInTeam(tiling, BlockIndex());
  const bool leads = ThreadIndex() < tiling.slice_channels.value();
  if (leads) mail.Send(round, rank, ThreadIndex(), own);
  if (!tiling.relays()) meanwhile();
  if (round == 0) mail.AwaitEmptied();

  const Role role(tiling.merged_channels, BlockThreads());
  const int channel = (tiling.relays() ? rank * role.width : 0) + role.channel;
  const int parts = (tiling.team_size + kMessagesPerThread - 1) / kMessagesPerThread;
  const bool merges = role.part < parts && channel < tiling.slice_channels.value();
  Summary total{};
  if (merges) {
    Summary received[kMessagesPerThread];
    mail.Receive(round, role.part, parts, tiling.team_size, channel, received);
    total = Summary::Merge(received);
  }
  total = MergeParts(role, parts, total, scratch);
  if (!tiling.relays()) return total;

  const int relay = tiling.team_size;
  if (merges && role.part == 0) mail.Send(round, relay, channel, total);
  meanwhile();  // Not sooner: the whole team waits for this block's totals.
  Summary relayed[1] = {};
  if (leads) mail.Receive(round, relay, 1, relay + 1, ThreadIndex(), relayed);
  return relayed[0];
}

template <typename V, typename Summary, typename Meanwhile>
BN_DEVICE Summary ReduceSlice(const Tiling& tiling, const Staging& staging, Mail& mail, int round,
                              const Lanes<typename V::Type, Summary>& lanes, Meanwhile meanwhile) {
  auto* scratch = reinterpret_cast<Summary*>(SharedMemory() + staging.scratch);
  const Role role(tiling.slice_channels, V::kRows ? BlockThreads() : tiling.active_threads);
  Summary total;
  if constexpr (V::kRows) {
    total = MergeRows<V>(tiling, role, lanes, scratch);
  } else {
    total = MergeLanes<V>(tiling, lanes, scratch);
  }
  total = MergeParts(role, role.parts, total, scratch);
  if (tiling.team_size > 1) total = MergeTeam(tiling, mail, round, total, scratch, meanwhile);
  SyncBlock();  // The scratch space becomes a ring again.
  return total;
}

// After `ReduceSlice`: merges each leader's summary with the others of its `merged` channels.
template <typename Summary>
BN_DEVICE Summary MergeChannels(const Tiling& tiling, const Staging& staging, int merged,
                                const Summary& own) {
  static_assert(sizeof(Summary) <= kPacketBytes);
  auto* table = reinterpret_cast<Summary*>(SharedMemory() + staging.channel_table);
  const bool leads = ThreadIndex() < tiling.slice_channels.value();
  if (leads) table[ThreadIndex()] = own;
  SyncBlock();
  const int first = ThreadIndex() / merged * merged;
  const auto load = [&](int channel) { return table[channel]; };
  return MergeEvery<kFanIn / 2>(first, 1, leads ? first + merged : 0, load, Summary{});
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
