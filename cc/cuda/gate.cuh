// Reads and writes a packet's bits of the gate.
#pragma once

#include <cstdint>

#include "cuda/walk.cuh"

namespace bn::cuda {

// The whole warp must call it: float32 packets share a byte with their neighbour.
template <typename V>
BN_DEVICE void StoreGate(uint8_t* gate, const Place<V>& place, uint32_t open) {
  bool writes = place.inside();
  if constexpr (V::kLanes == 4) {
    open |= SwapWithNeighbour(open) << 4;
    writes = writes && ThreadIndex() % 2 == 0;
  }
  if (writes) gate[place.element() >> 3] = static_cast<uint8_t>(open);
}

// Asynchronous copies move four bytes at least, so this takes the word around the packet's bits.
template <typename V>
BN_DEVICE void FetchGate(const uint8_t* gate, int64_t gate_bytes, const Place<V>& place,
                         uint32_t* word) {
  const int64_t first_byte = place.element() >> 5 << 2;
  const int64_t bytes_left = gate_bytes - first_byte;
  StartWordCopy(word, gate + first_byte, bytes_left < 4 ? static_cast<int>(bytes_left) : 4);
}

template <typename V>
BN_DEVICE uint32_t OpenLanesOf(uint32_t word, const Place<V>& place) {
  return word >> (place.element() & 31);
}

}  // namespace bn::cuda
