// What both directions do alike.
#pragma once

#include "cuda/common/matrices.cuh"
#include "cuda/common/store.cuh"
#include "cuda/projection/projection.h"

namespace bn::cuda::projection {

// A warp takes two bands of 16 rows at once. A thread has one packet in every eighth of them.
inline constexpr int kBands = 2;
inline constexpr int kPackets = 2 * kBands;

template <typename Type>
BN_DEVICE Lanes<Type> LanesAt(int offset) {
  const Packet* packets = &SharedAt<Packet>(offset);
  return Widen<Type>(kBytesOf<Type> == 2, packets, packets + 1);
}

// The means, gains and biases of `count` inputs, in shared memory. Past the last input they are 0.
struct AffineTable {
  int offset;
  int count;

  BN_DEVICE void Fill(const Problem& problem, const Buffers& b, int first_input) const {
#pragma unroll 1
    for (int i = 4 * ThreadIndex(); i < count; i += 4 * BlockThreads()) {
      const bool inside = first_input + i < problem.inputs;
      const auto four = [&](const float* vector) {
        Packet packet{};
        LoadConstantPacket(vector + first_input + i, packet.words, inside);
        return packet;
      };
      const Packet mean = four(b.mean), bias = four(b.bias);
      const Lanes<Float32> var = Widen<Float32>(four(b.var));
      Lanes<Float32> gain = Widen<Float32>(four(b.scale));
      Unrolled<4>(
          [&](int j) { gain[j] *= inside ? InverseDeviation(var[j], problem.epsilon) : 0; });
      const Packet rows[] = {mean, Narrow(gain), bias};
      Unrolled<3>(
          [&](int j) { SharedAt<Packet>(offset + (j * count + i) * sizeof(float)) = rows[j]; });
    }
  }

  template <typename Type>
  BN_DEVICE Lanes<Type, Affine> OfPacket(int packet) const {
    const auto row = [&](int i) {
      return LanesAt<Type>(offset + (i * count + packet * kLanesOf<Type>)*sizeof(float));
    };
    const Lanes<Type> mean = row(0), gain = row(1), bias = row(2);
    Lanes<Type, Affine> affine;
    ForEachLane<Type>([&](int lane) { affine[lane] = {mean[lane], gain[lane], bias[lane]}; });
    return affine;
  }
};

// Calls `body(norm, i, value)` for each of a thread's packets, with its one of the `values`. Only
// the cheap activations are unrolled, so for the others the values take turns in the first place.
template <typename Type, typename Value, typename Body>
BN_DEVICE void ForEachPacket(const Activation& activation, const Lanes<Type, Affine>& affine,
                             Value (&values)[kPackets], Body body) {
  using Cheap = KnownList<Known<None>, Known<Relu>, Known<Relu6>>;
  Specialise<AllActivations>({activation.index}, Cheap{},
                             [&](const Epilogue& e, auto tag) BN_INLINE {
                               using Tag = decltype(tag);
                               const LoadSide<Type, typename Tag::Activations> norm(
                                   {e.activation}, activation.parameter, affine);
#pragma unroll(Tag::kUnrolled ? kPackets : 1)
                               for (int i = 0; i < kPackets; ++i) {
                                 Value own = values[0];
                                 body(norm, i, own);
                                 Unrolled<kPackets - 1>([&](int j) { values[j] = values[j + 1]; });
                                 values[kPackets - 1] = own;
                               }
                             });
}

// `kernel_of(type, groups)` gets both as types.
template <typename KernelOf>
auto KernelFor(KernelOf kernel_of, DataType type, int groups) {
  return WithType(type, [&](auto element) {
    return groups == 1   ? kernel_of(element, std::integral_constant<int, 1>{})
           : groups == 2 ? kernel_of(element, std::integral_constant<int, 2>{})
           : groups == 3 ? kernel_of(element, std::integral_constant<int, 3>{})
                         : kernel_of(element, std::integral_constant<int, 4>{});
  });
}

template <typename KernelOf>
void LoadEach(KernelOf kernel_of, const DeviceLimits& device) {
  for (const DataType type : {DataType::kFloat16, DataType::kBFloat16, DataType::kFloat32}) {
    for (int groups = 1; groups <= kMostChannels / kGroupChannels; ++groups) {
      LoadKernel(KernelFor(kernel_of, type, groups), device);
    }
  }
}

}  // namespace bn::cuda::projection
