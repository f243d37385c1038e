// Merges what the parts of a pass have left in the workspace, in a fixed order.
#pragma once

#include "cuda/common/summaries.cuh"

namespace bn::cuda {

inline constexpr int kTotalThreads = 256;
inline constexpr int kTotalLoads = 8;

struct Total {
  float value;

  template <int kParts>
  static BN_DEVICE Total Merge(const Total (&parts)[kParts]) {
    Total total{};
    Unrolled<kParts>([&](int i) { total.value += parts[i].value; });
    return total;
  }
};

// Neighbouring totals, which a thread loads at once.
struct alignas(kPacketBytes) Four {
  float values[4];

  BN_DEVICE void Add(const Four& other) {
    Unrolled<4>([&](int i) { values[i] += other.values[i]; });
  }

  template <int kParts>
  static BN_DEVICE Four Merge(const Four (&parts)[kParts]) {
    Four total{};
    Unrolled<kParts>([&](int i) { total.Add(parts[i]); });
    return total;
  }
};

// So many threads share an entry that each loads about once.
BN_HOST_DEVICE int Sharers(int parts) {
  int sharers = 1;
  while (sharers < 32 && sharers * kTotalLoads < parts) sharers *= 2;
  return sharers;
}

template <typename Summary>
Grid GridForTotals(int parts, int entries) {
  return {CeilDiv(entries, kTotalThreads / Sharers(parts)), kTotalThreads,
          kTotalThreads * static_cast<int>(sizeof(Summary))};
}

// The workspace is [parts, entries]. Calls `store(entry, total)` once for each.
template <typename Summary, typename Store>
BN_DEVICE void ForEachTotal(const Workspace& workspace, int parts, int entries, Store store) {
  const int sharers = Sharers(parts);
  const int width = kTotalThreads / sharers;
  const int entry = BlockIndex() * width + ThreadIndex() % width;
  const auto* const left = static_cast<const Summary*>(workspace.data);
  auto* const shares = reinterpret_cast<Summary*>(SharedMemory());
  shares[ThreadIndex()] = MergeEvery<kTotalLoads>(
      ThreadIndex() / width, sharers, entry < entries ? parts : 0,
      [&](int part) { return left[int64_t{part} * entries + entry]; }, Summary{});
  SyncBlock();
  if (ThreadIndex() >= width || entry >= entries) return;
  store(entry,
        MergeEvery<kTotalLoads>(
            1, 1, sharers, [&](int sharer) { return shares[sharer * width + ThreadIndex()]; },
            shares[ThreadIndex()]));
}

}  // namespace bn::cuda
