// An x that is several buffers, side by side along the channels. Plain C++.
#pragma once

#include "cuda/common/basics.h"

namespace bn::cuda {

// The table is a part of a kernel's argument.
inline constexpr int kMostPieces = 64;

struct Pieces {
  int count;
  int channels[kMostPieces];  // Multiples of 8.
  const void* x[kMostPieces];
  void* dx[kMostPieces];
};

// Where one packet of each row lies.
struct InPiece {
  const void* x;
  void* dx;
  int packets;  // In a row of its piece.
  int packet;
};

// Every thread reads the whole table in step, which constant memory serves fastest.
BN_HOST_DEVICE InPiece FindInPieces(const Pieces& pieces, int lanes, int packet) {
  InPiece own{};
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
  for (int i = 0; i < pieces.count; ++i) {
    const InPiece place{pieces.x[i], pieces.dx[i], pieces.channels[i] / lanes, packet};
    if (packet >= 0) own = place;
    packet -= place.packets;
  }
  return own;
}

}  // namespace bn::cuda
