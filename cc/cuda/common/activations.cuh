// The activations, as functors. Each matches `jax.nn`'s value and slope, at kinks and NaN too.
#pragma once

#include <cmath>
#include <type_traits>

#include "cuda/common/packet.cuh"

namespace bn::cuda {

BN_DEVICE float FastExp(float z) { return FastExp2(1.44269504f * z); }
BN_DEVICE float Sigmoid(float z) { return FastReciprocal(1.0f + FastExp(-z)); }

// A functor has `kName`, `Value(z)` and `Slope(z)`. It `KeepsOrder` if a larger z never gives less.
struct Smooth {
  static constexpr float kCost = 1.5f;
  float parameter;

  static constexpr bool KeepsOrder(float) { return false; }
};

// In place of a slope it has `IsOpen(z)`, where that is 1, and the cotangent everywhere else.
struct Gated {
  static constexpr float kCost = 1;
  float parameter;

  static constexpr bool KeepsOrder(float) { return true; }
  BN_DEVICE float Closed(float) const { return 0; }
};

struct None : Gated {
  static constexpr const char* kName = "none";
  BN_DEVICE float Value(float z) const { return z; }
  BN_DEVICE bool IsOpen(float) const { return true; }
};

struct Relu : Gated {
  static constexpr const char* kName = "relu";
  BN_DEVICE float Value(float z) const { return Larger(z, 0); }
  BN_DEVICE bool IsOpen(float z) const { return z > 0; }
};

struct Relu6 : Gated {
  static constexpr const char* kName = "relu6";
  BN_DEVICE float Value(float z) const { return Smaller(Larger(z, 0), 6); }
  BN_DEVICE bool IsOpen(float z) const { return z > 0 && z < 6; }
};

struct LeakyRelu : Gated {
  static constexpr const char* kName = "leaky_relu";
  static constexpr bool KeepsOrder(float slope) { return slope > 0; }
  BN_DEVICE float Value(float z) const { return IsOpen(z) ? z : parameter * z; }
  BN_DEVICE bool IsOpen(float z) const { return z >= 0; }
  BN_DEVICE float Closed(float cotangent) const { return parameter * cotangent; }
};

struct Silu : Smooth {
  static constexpr const char* kName = "silu";
  BN_DEVICE float Value(float z) const { return z * Sigmoid(z); }
  BN_DEVICE float Slope(float z) const {
    const float sigmoid = Sigmoid(z);
    return fmaf(z * sigmoid, 1 - sigmoid, sigmoid);
  }
};

struct Elu : Smooth {
  static constexpr const char* kName = "elu";
  static constexpr bool KeepsOrder(float alpha) { return alpha > 0; }
  BN_DEVICE float Value(float z) const {
    // Near zero, subtracting one would cancel.
    const float series = z * fmaf(z, fmaf(z, fmaf(z, 1.0f / 24, 1.0f / 6), 0.5f), 1);
    // Each side is computed before it is chosen, or the lanes of a warp would branch apart.
    const float direct = FastExp(z) - 1;
    const float negative = parameter * (z > -0.08f ? series : direct);
    return z > 0 ? z : negative;
  }
  BN_DEVICE float Slope(float z) const { return z > 0 ? 1 : parameter * FastExp(z); }
};

struct HardSwish : Smooth {
  static constexpr const char* kName = "hard_swish";
  static BN_DEVICE float Ramp(float z) { return Relu6{}.Value(z + 3) * (1.0f / 6); }
  BN_DEVICE float Value(float z) const { return z * Ramp(z); }
  BN_DEVICE float Slope(float z) const { return fabsf(z) < 3 ? fmaf(z, 1.0f / 3, 0.5f) : Ramp(z); }
};

// Half of one plus a hyperbolic tangent is a sigmoid of twice the argument.
struct Gelu : Smooth {
  static constexpr const char* kName = "gelu";
  static constexpr float kLinear = 1.59576912f;
  static constexpr float kCubic = 0.044715f * kLinear;
  static BN_DEVICE float Gate(float z) { return Sigmoid(z * fmaf(z * z, kCubic, kLinear)); }
  BN_DEVICE float Value(float z) const { return z * Gate(z); }
  BN_DEVICE float Slope(float z) const {
    const float gate = Gate(z);
    return fmaf(z * gate * (1 - gate), fmaf(z * z, 3 * kCubic, kLinear), gate);
  }
};

struct ExactGelu : Smooth {
  static constexpr const char* kName = "exact_gelu";
  static BN_DEVICE float Density(float z) {
    return FastExp2(fmaf(z * z, -0.72134752f, -1.32574806f));
  }
  // The tail over the density is fitted to a relative 1e-7 near zero, and 1e-4 far out.
  static BN_DEVICE float Distribution(float z) {
    const float t = FastReciprocal(fmaf(fabsf(z), 0.254f, 1));
    const float high =
        fmaf(t, fmaf(t, fmaf(t, -0.216935794f, 0.76227379f), -0.536409574f), 0.614524839f);
    const float ratio =
        t * fmaf(t, fmaf(t, fmaf(t, high, 0.0981373833f), 0.279710546f), 0.252012847f);
    const float tail = Density(z) * ratio;
    return z > 0 ? 1 - tail : tail;
  }
  BN_DEVICE float Value(float z) const { return z * Distribution(z); }
  BN_DEVICE float Slope(float z) const { return fmaf(z, Density(z), Distribution(z)); }
};

// With e = exp(z) and n = e (e + 2), tanh(softplus(z)) is n / (n + 2).
struct Mish : Smooth {
  static constexpr const char* kName = "mish";
  static constexpr float kSaturated = 20;
  BN_DEVICE float Value(float z) const {
    const float e = FastExp(Smaller(z, kSaturated));
    const float n = e * (e + 2);
    return z * (n * FastReciprocal(n + 2));
  }
  BN_DEVICE float Slope(float z) const {
    z = Smaller(z, kSaturated);
    const float e = FastExp(z);
    const float n = e * (e + 2);
    const float inverse = FastReciprocal(n + 2);
    return inverse * fmaf(4 * z * inverse, fmaf(e, e, e), n);
  }
};

// One word of activated values. Clipping commutes with rounding, after which it takes two at once.
template <typename Type, typename Functor>
BN_DEVICE uint32_t ActivatedWord(const Functor& f, const float* z) {
  constexpr bool kIsSix = std::is_same_v<Functor, Relu6>;
  if constexpr (kLanesOf<Type> == 8 && (kIsSix || std::is_same_v<Functor, Relu>)) {
    const float sixes[] = {6, 6};
    const uint32_t word = Type::AtLeast(Type::Narrow(z), 0);
    return kIsSix ? Type::AtMost(word, Type::Narrow(sixes)) : word;
  } else {
    const float values[] = {f.Value(z[0]), kLanesOf<Type> == 8 ? f.Value(z[1]) : 0};
    return Type::Narrow(values);
  }
}

template <typename... Functors>
struct ActivationList {
  // Calls `visit(functor)` for the one at `index`. Any later index gives the last.
  template <typename Visit>
  static BN_DEVICE void With(int index, float parameter, Visit visit) {
    int position = 0;
    const auto visit_if = [&](auto functor) BN_INLINE {
      if (index != position++ && position != kSize) return false;
      visit(functor);
      return true;
    };
    (void)(visit_if(Functors{{parameter}}) || ...);
  }

  static constexpr int kSize = sizeof...(Functors);

  template <typename Functor>
  static constexpr int IndexOf() {
    int index = 0;
    (void)((std::is_same_v<Functor, Functors> || (++index, false)) || ...);
    return index;
  }

  template <typename... More>
  using Extended = ActivationList<Functors..., More...>;
};

// These only zero a cotangent. They have kernels of their own, which nothing else can slow down.
using BasicActivations = ActivationList<None, Relu, Relu6>;
// The pool kernels are built for these: all that can keep the order.
using OrderedActivations = BasicActivations::Extended<LeakyRelu, Elu>;
using AllActivations = OrderedActivations::Extended<Silu, HardSwish, Gelu, ExactGelu, Mish>;

template <typename Functor>
inline constexpr int kIndexOf = AllActivations::IndexOf<Functor>();

template <typename Functor>
inline constexpr bool kIsGated = std::is_base_of_v<Gated, Functor>;

// Applies one activation out of `List` to the lanes of a packet.
template <typename List>
struct Activator {
  int index;
  float parameter;

  BN_DEVICE bool IsNone() const { return index == kIndexOf<None>; }

  template <typename Type>
  BN_DEVICE void Apply(Lanes<Type>& z) const {
    List::With(index, parameter, [&](auto f) BN_INLINE {
      ForEachLane<Type>([&](int lane) { z[lane] = f.Value(z[lane]); });
    });
  }

  // The gate's bits.
  template <typename Type>
  BN_DEVICE uint32_t OpenLanes(const Lanes<Type>& z) const {
    uint32_t open = 0;
    List::With(index, parameter, [&](auto f) BN_INLINE {
      if constexpr (kIsGated<decltype(f)>) {
        ForEachLane<Type>([&](int lane) { open |= f.IsOpen(z[lane]) ? 1u << lane : 0; });
      }
    });
    return open;
  }

  // These turn the cotangent of the activation's output into that of its input, z.
  template <typename Type>
  BN_DEVICE void PullBack(const Lanes<Type>& z, Lanes<Type>& cotangent) const {
    List::With(index, parameter, [&](auto f) BN_INLINE {
      ForEachLane<Type>([&](int lane) {
        if constexpr (kIsGated<decltype(f)>) {
          cotangent[lane] = f.IsOpen(z[lane]) ? cotangent[lane] : f.Closed(cotangent[lane]);
        } else {
          cotangent[lane] *= f.Slope(z[lane]);
        }
      });
    });
  }

  template <typename Type>
  BN_DEVICE void PullBack(uint32_t open, Lanes<Type>& cotangent) const {
    List::With(index, parameter, [&](auto f) BN_INLINE {
      if constexpr (kIsGated<decltype(f)>) {
        ForEachLane<Type>([&](int lane) {
          cotangent[lane] = HasLane(open, lane) ? cotangent[lane] : f.Closed(cotangent[lane]);
        });
      }
    });
  }
};

}  // namespace bn::cuda
