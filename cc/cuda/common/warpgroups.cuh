// Hopper's products, which a *warpgroup* of four warps makes together. Only `90a` has them.
#pragma once

#include "cuda/common/intrinsics.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define BN_HAS_WARPGROUPS

namespace bn::cuda {

// After the next barrier, they see what the thread has written to shared memory.
BN_DEVICE void PublishToWarpgroups() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// A right factor in shared memory. It has a packet for each column, and `pitch` bytes on come the
// next packets along the sum.
class SharedFactor {
 public:
  BN_DEVICE SharedFactor(const void* shared, int pitch)
      : low_((SharedAddress(shared) & 0x3ffff) >> 4 | pitch << 12), step_(pitch / 8) {}

  BN_DEVICE uint64_t Descriptor(int step) const {
    constexpr uint64_t kPacketsToNextEight = 8;
    return (low_ + step * step_) | kPacketsToNextEight << 32;
  }

 private:
  uint32_t low_;
  uint32_t step_;
};

// Four steps of a product of 64 rows with 128 columns. Each warp holds its 16 rows, and their sums,
// as for `MultiplyAdd`. Unless it `kAdds`, the sums start at zero.
// clang-format off
#define BN_FOUR(c, a) c(a[0]), c(a[1]), c(a[2]), c(a[3])
#define BN_SIXTEEN(c, a, i) \
  BN_FOUR(c, a[i]), BN_FOUR(c, a[i + 1]), BN_FOUR(c, a[i + 2]), BN_FOUR(c, a[i + 3])
#define BN_STEP(shape_and_types, operands)                                                      \
  "wgmma.mma_async.sync.aligned." shape_and_types                                               \
  " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19," \
  "%20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36, %37,"   \
  "%38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55,"   \
  "%56, %57, %58, %59, %60, %61, %62, %63}, " operands ";"
#define BN_MULTIPLY_IN_WARPGROUP(name, shape_and_types, options)                            \
  template <bool kAdds>                                                                     \
  BN_DEVICE void name(const uint32_t (&a)[4][4], SharedFactor b, float (&sums)[16][4]) {    \
    asm volatile("wgmma.fence.sync.aligned;"                                                \
                 BN_STEP(shape_and_types, "{%64, %65, %66, %67}, %80, %84, " options)       \
                 BN_STEP(shape_and_types, "{%68, %69, %70, %71}, %81, 1, " options)         \
                 BN_STEP(shape_and_types, "{%72, %73, %74, %75}, %82, 1, " options)         \
                 BN_STEP(shape_and_types, "{%76, %77, %78, %79}, %83, 1, " options)         \
                 "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"        \
                 : BN_SIXTEEN("+f", sums, 0), BN_SIXTEEN("+f", sums, 4),                    \
                   BN_SIXTEEN("+f", sums, 8), BN_SIXTEEN("+f", sums, 12)                    \
                 : BN_SIXTEEN("r", a, 0), "l"(b.Descriptor(0)), "l"(b.Descriptor(1)),       \
                   "l"(b.Descriptor(2)), "l"(b.Descriptor(3)), "n"(int{kAdds})              \
                 : "memory");                                                               \
  }
// clang-format on
BN_MULTIPLY_IN_WARPGROUP(MultiplyHalvesInWarpgroup, "m64n128k16.f32.f16.f16", "1, 1, 0")
BN_MULTIPLY_IN_WARPGROUP(MultiplyBFloat16sInWarpgroup, "m64n128k16.f32.bf16.bf16", "1, 1, 0")
BN_MULTIPLY_IN_WARPGROUP(MultiplyTensorFloatsInWarpgroup, "m64n128k8.f32.tf32.tf32", "1, 1")
#undef BN_MULTIPLY_IN_WARPGROUP
#undef BN_STEP
#undef BN_SIXTEEN
#undef BN_FOUR

}  // namespace bn::cuda
#endif
