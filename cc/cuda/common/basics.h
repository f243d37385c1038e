// What all kernels share with their planners and callers. Plain C++: it needs no CUDA header.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <type_traits>

#ifdef __CUDACC__
#define BN_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define BN_HOST_DEVICE inline
#endif

namespace bn::cuda {

inline constexpr int kPacketBytes = 16;
inline constexpr int kLineBytes = 128;
inline constexpr int kWarpThreads = 32;

enum class DataType { kFloat16, kBFloat16, kFloat32 };

BN_HOST_DEVICE constexpr int BytesOf(DataType type) { return type == DataType::kFloat32 ? 4 : 2; }

// One of the functors in activations.cuh. The default is none.
struct Activation {
  int index = 0;
  float parameter = 0;
  bool has_gate = false;  // Whether one bit gives its slope.
  float cost = 1;         // How much it slows a walk.
  bool keeps_order = true;
};

std::optional<Activation> FindActivation(std::string_view name, float parameter = 0);

// Scales the normalised values of one position. The bits of a float, or else `kDropped`, which
// gives zeros even for NaN.
using BranchWord = uint32_t;
inline constexpr BranchWord kDropped = 1u << 31;

// Which of the tensors beside a half-precision x are float32. Each goes with its cotangent.
struct Wide {
  bool y = false;
  bool copy = false;
  bool residual = false;

  BN_HOST_DEVICE bool any() const { return y || copy || residual; }
};

// May be dirty, and carries nothing between calls.
struct Workspace {
  void* data;
  int64_t bytes;
};

struct Grid {
  int blocks;
  int threads;
  int shared_bytes = 0;
  bool cooperative = false;  // Whether blocks wait for each other.
};

template <typename Int>
BN_HOST_DEVICE constexpr Int CeilDiv(Int n, std::common_type_t<Int> d) {
  return (n + d - 1) / d;
}

BN_HOST_DEVICE constexpr int RoundUp(int value, int multiple) {
  return CeilDiv(value, multiple) * multiple;
}

// Division of values below 2^31 by a fixed divisor, as a multiplication and a shift.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int divisor) : divisor_(divisor) {
    while ((int64_t{1} << shift_) < divisor) ++shift_;
    multiplier_ = static_cast<uint32_t>((((uint64_t{1} << shift_) - divisor) << 32) / divisor + 1);
  }

  BN_HOST_DEVICE int value() const { return divisor_; }
  BN_HOST_DEVICE int Quotient(int n) const {
    const auto high = static_cast<uint32_t>(uint64_t{multiplier_} * static_cast<uint32_t>(n) >> 32);
    return static_cast<int>((high + static_cast<uint32_t>(n)) >> shift_);
  }
  BN_HOST_DEVICE int Remainder(int n) const { return n - Quotient(n) * divisor_; }

 private:
  int divisor_ = 1;
  int shift_ = 0;
  uint32_t multiplier_ = 1;
};

}  // namespace bn::cuda
