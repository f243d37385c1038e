// What follows the normalisation in one phase of a call, and how loops are specialised for it.
#pragma once

#include "cuda/common/activations.cuh"

namespace bn::cuda {

struct Epilogue {
  enum Part : uint32_t {
    kResidual = 1,
    kGate = 2,
    kCopy = 4,  // A second y, or a second cotangent.
    kDz = 8,
    kBranch = 16,
    kWideY = 32,
    kWideCopy = 64,
    kWideResidual = 128,
    kCutGate = 256,  // It ends within a word.
  };

  int activation;
  uint32_t parts = 0;

  BN_HOST_DEVICE bool Has(uint32_t part) const { return (parts & part) != 0; }
  BN_HOST_DEVICE Epilogue With(Part part, bool present) const {
    return {activation, present ? parts | part : parts};
  }
  BN_HOST_DEVICE Epilogue With(const Wide& wide) const {
    return With(kWideY, wide.y).With(kWideCopy, wide.copy).With(kWideResidual, wide.residual);
  }
  // Backward reads one tensor beside dy: the second cotangent, or the residual.
  BN_HOST_DEVICE bool OtherIsWide() const { return Has(Has(kCopy) ? kWideCopy : kWideResidual); }
  BN_HOST_DEVICE bool operator==(const Epilogue& other) const {
    return activation == other.activation && parts == other.parts;
  }
};

// Epilogues that a loop has its own copy for. Each is a type, so that it is known while compiling.
template <typename Functor, uint32_t kParts = 0>
struct Known {
  using Activations = ActivationList<Functor>;
  static constexpr bool kUnrolled = true;
  static BN_DEVICE Epilogue Get() { return {kIndexOf<Functor>, kParts}; }
};

// Any other. A loop that branches among many activations gains nothing from being unrolled.
template <typename List>
struct Unknown {
  using Activations = List;
  static constexpr bool kUnrolled = List::kSize <= BasicActivations::kSize;
};

template <typename... Each>
struct KnownList {};

// Every activation from `kFirst` on with nothing else, and then `More`.
template <int kFirst, typename... More, typename... Functors>
auto EachActivationFrom(ActivationList<Functors...>) {
  return KnownList<std::conditional_t<(kIndexOf<Functors> >= kFirst), Known<Functors>, void>...,
                   More...>{};
}

// Runs `body(actual, tag)`. Where that is one of the known epilogues, the compiler gets to
// build a copy of the body's loop without branches, which a half-precision walk needs to keep up
// with memory. Copies cost build time.
template <typename List, typename... Each, typename Body>
BN_DEVICE void Specialise(const Epilogue& actual, KnownList<Each...>, Body body) {
  [[maybe_unused]] const auto run_if_equal = [&](auto* known) BN_INLINE {
    using One = std::remove_pointer_t<decltype(known)>;
    if constexpr (!std::is_void_v<One>) {
      if (actual == One::Get()) {
        body(One::Get(), One{});
        return true;
      }
    }
    return false;
  };
  if (!(run_if_equal(static_cast<Each*>(nullptr)) || ...)) body(actual, Unknown<List>{});
}

}  // namespace bn::cuda
