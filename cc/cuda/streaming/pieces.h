// The streaming kernels for an x that is several buffers, side by side along the channels.
//
// Backward stores the direct term of dx in pieces too. Plain C++: callers need no CUDA header.
#pragma once

#include "cuda/common/pieces.h"
#include "cuda/streaming/streaming.h"

namespace bn::cuda::streaming {

void LoadPieceKernels();

// As in streaming.h, but without `x`, `dx` and y's moments. Forward needs no workspace.
void ForwardOnPieces(const Problem& problem, const Pieces& pieces, const Buffers& buffers,
                     void* stream);
void BackwardOnPieces(const Problem& problem, const Pieces& pieces, const Buffers& buffers,
                      void* stream);

}  // namespace bn::cuda::streaming
