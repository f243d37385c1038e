// A thread's channels lie in one piece, so it looks that up once.
#include <limits>

#include "cuda/streaming/pieces.h"
#include "cuda/streaming/thread.cuh"

namespace bn::cuda::streaming {
namespace {

struct PieceParameters : Parameters {
  Pieces pieces;
};

// One packet of each row, in a tensor whose rows have so many `packets`.
struct Column {
  const void* data;
  int packets;
  int packet;

  BN_DEVICE const Packet* At(const Place& place) const {
    return static_cast<const Packet*>(data) + place.row * packets + packet;
  }
};

struct OwnPiece {
  Column x;
  Column dx;
};

template <typename Type>
BN_DEVICE OwnPiece PieceOf(const Pieces& pieces, int packet) {
  const InPiece in = FindInPieces(pieces, kLanesOf<Type>, packet);
  return {{in.x, in.packets, in.packet}, {in.dx, in.packets, in.packet}};
}

template <typename Type>
BN_CROWDED_KERNEL(kThreads, kResident)
void PiecesForward(BN_PARAMETER PieceParameters p) {
  const Thread<Type> thread(p);
  const OwnPiece own = PieceOf<Type>(p.pieces, thread.packet());
  WithNorm(p.problem.activation, thread.Affines(), [&](const auto& norm) BN_INLINE {
    const auto body = [&](const Packet* x) BN_INLINE {
      return norm.ActivatedPacket(norm.Normalised(Widen<Type>(*x)));
    };
    thread.Map(Whole{p.buffers.y}, body, own.x);
  });
}

template <typename Type>
BN_CROWDED_KERNEL(kThreads, kResident)
void PiecesBackward(BN_PARAMETER PieceParameters p) {
  const Thread<Type> thread(p);
  const OwnPiece own = PieceOf<Type>(p.pieces, thread.packet());
  Lanes<Type, GradientSums> sums{};
  WithNorm(p.problem.activation, thread.Affines(), [&](const auto& norm) BN_INLINE {
    const auto body = [&](const Packet* packets) BN_INLINE {
      const Lanes<Type> x = Widen<Type>(packets[0]);
      Lanes<Type> dz = Widen<Type>(packets[1]);
      norm.PullBack(dz, [&]() BN_INLINE { return x; });
      AddGradients(norm, dz, x, sums);
      return Narrow(norm.DirectTerm(dz));
    };
    thread.Map(own.dx, body, own.x, Whole{p.buffers.dy});
  });
  thread.HandIn(sums);
}

using Kernel = void (*)(PieceParameters);

Kernel ForwardOf(DataType type) {
  return WithType(type, [](auto element) -> Kernel { return PiecesForward<decltype(element)>; });
}

Kernel BackwardOf(DataType type) {
  return WithType(type, [](auto element) -> Kernel { return PiecesBackward<decltype(element)>; });
}

}  // namespace

void LoadPieceKernels() {
  LoadKernels();
  OncePerDevice([](const DeviceLimits& device) {
    for (const DataType type : {DataType::kFloat16, DataType::kBFloat16, DataType::kFloat32}) {
      for (const Kernel kernel : {ForwardOf(type), BackwardOf(type)}) LoadKernel(kernel, device);
    }
  });
}

void ForwardOnPieces(const Problem& problem, const Pieces& pieces, const Buffers& buffers,
                     void* stream) {
  LoadPieceKernels();
  const Parameters p = Divided(problem, buffers, std::numeric_limits<int>::max());
  Launch(ForwardOf(problem.type), {p, pieces}, GridOf(p, 0), stream);
}

void BackwardOnPieces(const Problem& problem, const Pieces& pieces, const Buffers& buffers,
                      void* stream) {
  LoadPieceKernels();
  const int64_t room = PartsWithRoom(problem, buffers, sizeof(GradientSums));
  const Parameters p = Divided(problem, buffers, room);
  Launch(BackwardOf(problem.type), {p, pieces}, GridOf(p, sizeof(GradientSums)), stream);
  AddUpGradients(p, stream);
}

}  // namespace bn::cuda::streaming
