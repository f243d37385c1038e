// Reads and writes a packet's bits of the gate.
#pragma once

#include <cstdint>

#include "cuda/walk.cuh"

namespace bn::cuda {

// The whole warp must call it: float32 packets share a byte with their neighbour.
template <typename V>
BN_DEVICE void StoreGate(uint8_t* gate, const Place<V>& place, uint32_t open, CachePolicy policy) {
  bool writes = place.inside();
  if constexpr (V::kLanes == 4) {
    open |= SwapWithNeighbour(open) << 4;
    writes = writes && ThreadIndex() % 2 == 0;
  }
  if (writes) StoreByte(gate + (place.element() >> 3), open, policy);
}

// Asynchronous copies move four bytes at least, so this takes the word around the packet's bits.
template <typename V>
BN_DEVICE void FetchGate(const uint8_t* gate, int64_t gate_bytes, const Place<V>& place,
                         uint32_t* word, CachePolicy policy) {
  const int64_t first_byte = place.element() >> 5 << 2;
  if (first_byte + 4 <= gate_bytes) {
    StartWordCopy(word, gate + first_byte, policy);
  } else {
    *word = uint32_t{gate[place.element() >> 3]} << (place.element() & 24);
  }
}

template <typename V>
BN_DEVICE uint32_t OpenLanesOf(uint32_t word, const Place<V>& place) {
  return word >> (place.element() & 31);
}

}  // namespace bn::cuda
