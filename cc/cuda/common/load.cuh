// The load side of every kernel: the norm and its epilogue, applied to values as they arrive.
//
// A kernel says where the other tensors are through an object `beside`, and is asked only for those
// that its epilogue has:
//   beside.Branch()  the `BranchWord` of the position
//   beside.Other()   the lanes of the residual, or of the second cotangent
//   beside.Gate()    the gate's bits
#pragma once

#include <cmath>

#include "cuda/common/epilogue.cuh"

namespace bn::cuda {

BN_DEVICE float InverseDeviation(float var, float epsilon) { return 1.0f / sqrtf(var + epsilon); }

// A channel's normalisation. The mean is not folded into the bias, which would cancel badly.
struct alignas(kPacketBytes) Affine {
  float mean;
  float gain;
  float bias;

  // Backward repeats this to find the activation's slope, and must get the same bits.
  BN_DEVICE float operator()(float x) const { return fmaf(x - mean, gain, bias); }

  // Rounded like a correction's constant, so that they cancel exactly in a channel of one element,
  // which under a mask only the kernel can know of.
  BN_DEVICE float PullBack(float dz) const { return RoundedProduct(gain, dz); }
};

// For a kernel whose epilogue is only an activation.
template <typename Type>
struct NothingBeside {
  BN_DEVICE BranchWord Branch() const { return 0; }
  BN_DEVICE Lanes<Type> Other() const { return {}; }
  BN_DEVICE uint32_t Gate() const { return 0; }
};

// Below, z is the activation's input.
template <typename Type, typename Activations>
struct LoadSide {
  BN_DEVICE LoadSide(const Epilogue& epilogue, float parameter, const Lanes<Type, Affine>& affine)
      : epilogue(epilogue), activator{epilogue.activation, parameter}, affine(affine) {}

  // Scales the normalised values, or their cotangent.
  template <typename Beside>
  BN_DEVICE void AlongBranch(Lanes<Type>& values, const Beside& beside) const {
    if (!epilogue.Has(Epilogue::kBranch)) return;
    const BranchWord word = beside.Branch();
    ForEachLane<Type>([&](int lane) {
      values[lane] = word == kDropped ? 0 : values[lane] * FloatFromBits(word);
    });
  }

  // From x to z.
  template <typename Beside = NothingBeside<Type>>
  BN_DEVICE Lanes<Type> Normalised(Lanes<Type> x, const Beside& beside = {}) const {
    ForEachLane<Type>([&](int lane) { x[lane] = affine[lane](x[lane]); });
    AlongBranch(x, beside);
    if (epilogue.Has(Epilogue::kResidual)) AddTo(x, beside.Other());
    return x;
  }

  BN_DEVICE Lanes<Type> Activated(Lanes<Type> z) const {
    activator.Apply(z);
    return z;
  }

  BN_DEVICE Packet ActivatedPacket(const Lanes<Type>& z) const {
    Packet packet;
    Activations::With(activator.index, activator.parameter, [&](auto f) BN_INLINE {
      Unrolled<4>(
          [&](int i) { packet.words[i] = ActivatedWord<Type>(f, &z[i * kLanesOf<Type> / 4]); });
    });
    return packet;
  }

  BN_DEVICE bool SlopeNeedsX() const {
    return !epilogue.Has(Epilogue::kGate) && !activator.IsNone();
  }

  // From y's cotangent to z's. `x()` is called only if `SlopeNeedsX`.
  template <typename X, typename Beside = NothingBeside<Type>>
  BN_DEVICE void PullBack(Lanes<Type>& cotangent, X x, const Beside& beside = {}) const {
    if (epilogue.Has(Epilogue::kCopy)) AddTo(cotangent, beside.Other());
    if (epilogue.Has(Epilogue::kGate)) {
      activator.PullBack(beside.Gate(), cotangent);
    } else if (!activator.IsNone()) {
      activator.PullBack(Normalised(x(), beside), cotangent);
    }
  }

  // From the normalised values' cotangent to the part of dx that does not go through the
  // statistics.
  BN_DEVICE Lanes<Type> DirectTerm(Lanes<Type> cotangent) const {
    ForEachLane<Type>([&](int lane) { cotangent[lane] = affine[lane].PullBack(cotangent[lane]); });
    return cotangent;
  }

  Epilogue epilogue;
  Activator<Activations> activator;
  const Lanes<Type, Affine>& affine;
};

// Runs a copy of `body(norm)` that is compiled for the activation.
template <typename Type, typename Body>
BN_DEVICE void WithNorm(const Activation& activation, const Lanes<Type, Affine>& affine,
                        Body body) {
  AllActivations::With(activation.index, activation.parameter, [&](auto functor) BN_INLINE {
    using One = Known<decltype(functor)>;
    body(LoadSide<Type, typename One::Activations>(One::Get(), functor.parameter, affine));
  });
}

}  // namespace bn::cuda
