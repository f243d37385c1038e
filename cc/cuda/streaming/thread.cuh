// A thread keeps one packet of the channels, and takes every so many rows of one group.
#pragma once

#include <algorithm>

#include "cuda/common/once.h"
#include "cuda/common/store.cuh"
#include "cuda/common/totals.cuh"
#include "cuda/streaming/streaming.h"

namespace bn::cuda::streaming {

inline constexpr int kThreads = 256;
inline constexpr int kResident = 2;
inline constexpr int kWidestSlice = 64;
// Enough loads under way to hide the memory's latency.
inline constexpr int kPacketsAtOnce = 6;

struct Parameters {
  Problem problem;
  Buffers buffers;
  int packets;  // Of a row,
  int slice;    // and of those that one block keeps.
  int slices;
  int parts;  // The blocks that share a slice of a group.

  BN_HOST_DEVICE int entries() const { return problem.groups * problem.channels; }
};

// A thread's place: a row, counting those of all groups, and the packet in a whole tensor.
struct Place {
  int64_t row;
  int64_t packet;
};

// A tensor that has all the channels.
struct Whole {
  const void* data;

  BN_DEVICE const Packet* At(const Place& place) const {
    return static_cast<const Packet*>(data) + place.packet;
  }
};

template <typename Type>
class Thread {
 public:
  // Blocks start at the end of the tensor, which the kernel before has left in L2.
  explicit BN_DEVICE Thread(const Parameters& p)
      : p_(p),
        group_(p.problem.groups - 1 - BlockIndex() / (p.slices * p.parts)),
        part_(BlockIndex() / p.slices % p.parts),
        first_packet_(BlockIndex() % p.slices * p.slice),
        packet_(first_packet_ + ThreadIndex() % p.slice),
        down_(kThreads / p.slice),
        is_used_(ThreadIndex() < down_ * p.slice && packet_ < p.packets) {}

  BN_DEVICE Lanes<Type> Of(const float* vector) const {
    Packet packets[2] = {};
    Unrolled<kLanesOf<Type> / 4>([&](int i) {
      LoadConstantPacket(vector + EntryOf(packet_) + 4 * i, packets[i].words, is_used_);
    });
    return Widen<Type>(true, &packets[0], &packets[1]);
  }

  BN_DEVICE Lanes<Type, Affine> Affines() const {
    const Buffers& b = p_.buffers;
    const Lanes<Type> mean = Of(b.mean), var = Of(b.var), scale = Of(b.scale), bias = Of(b.bias);
    Lanes<Type, Affine> affine;
    ForEachLane<Type>([&](int lane) {
      const float gain = scale[lane] * InverseDeviation(var[lane], p_.problem.epsilon);
      affine[lane] = {mean[lane], gain, bias[lane]};
    });
    return affine;
  }

  BN_DEVICE int packet() const { return packet_; }

  // Stores `body(packets)`, which gets one packet of each source. Each tensor has a method `At`.
  template <typename Target, typename Body, typename... Sources>
  BN_DEVICE void Map(const Target& target, Body body, const Sources&... sources) const {
    constexpr int kRows = kPacketsAtOnce / sizeof...(Sources);
    const int64_t first = group_ * p_.problem.rows * p_.packets;
    const int step = down_ * p_.packets;
    const int64_t skipped = part_ * kRows * down_ + ThreadIndex() / p_.slice;
    const int64_t stride = int64_t{p_.parts} * kRows * step;
    int64_t offset = is_used_ ? (p_.problem.rows - 1 - skipped) * p_.packets + packet_ : -1;
    int64_t last_row = (group_ + 1) * p_.problem.rows - 1 - skipped;
    const auto place = [&](int row) BN_INLINE {
      return Place{last_row - row * down_, first + offset - row * step};
    };
#pragma unroll 1
    for (; offset >= 0; offset -= stride, last_row -= p_.parts * kRows * down_) {
      Packet packets[kRows][sizeof...(Sources)] = {};
      Unrolled<kRows>([&](int row) {
        Packet* packet = packets[row];
        (LoadPacket(sources.At(place(row)), packet++->words, CachePolicy::Drop(),
                    offset >= row * step),
         ...);
      });
      Unrolled<kRows>([&](int row) BN_INLINE {
        if (offset >= row * step) *const_cast<Packet*>(target.At(place(row))) = body(packets[row]);
      });
    }
  }

  template <typename Summary>
  BN_DEVICE void HandIn(const Lanes<Type, Summary>& own) const {
    const int width = p_.slice * kLanesOf<Type>;
    reinterpret_cast<Lanes<Type, Summary>*>(SharedMemory())[ThreadIndex()] = own;
    SyncBlock();
    const auto* const rows = reinterpret_cast<const Summary*>(SharedMemory());
    auto* const part = static_cast<Summary*>(p_.buffers.workspace.data) +
                       int64_t{part_} * p_.entries() + EntryOf(first_packet_);
    const int left = (p_.packets - first_packet_) * kLanesOf<Type>;
    for (int i = ThreadIndex(); i < width && i < left; i += kThreads) {
      part[i] = MergeEvery<8>(1, 1, down_, [&](int row) { return rows[row * width + i]; }, rows[i]);
    }
  }

 private:
  BN_DEVICE int EntryOf(int packet) const {
    return group_ * p_.problem.channels + packet * kLanesOf<Type>;
  }

  const Parameters& p_;
  const int group_;
  const int part_;
  const int first_packet_;
  const int packet_;
  const int down_;
  const bool is_used_;
};

// One wave of blocks, unless there are more groups than that, and no more parts than `most_parts`.
Parameters Divided(const Problem& problem, const Buffers& buffers, int64_t most_parts);

// How many parts have room in the workspace for a `Summary` of each channel.
int64_t PartsWithRoom(const Problem& problem, const Buffers& buffers, int summary_bytes);

inline Grid GridOf(const Parameters& p, int summary_bytes) {
  const int lanes = p.problem.channels / p.packets;
  return {p.problem.groups * p.slices * p.parts, kThreads, kThreads * lanes * summary_bytes};
}

// Enqueues the kernel that adds up what a backward kernel's blocks have handed in.
void AddUpGradients(const Parameters& p, void* stream);

}  // namespace bn::cuda::streaming
