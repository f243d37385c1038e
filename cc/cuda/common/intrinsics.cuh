// Everything that only a GPU can do. The tests swap this one header for a CPU version.
#pragma once

#include <cooperative_groups.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <utility>

#include "cuda/common/basics.h"
#include "cuda/common/check.h"
#include "cuda/common/device.h"

#define BN_DEVICE __device__ __forceinline__
#define BN_INLINE __attribute__((always_inline))
// Leaves each block few enough registers for so many to share a multiprocessor.
#define BN_CROWDED_KERNEL(threads, blocks) __global__ __launch_bounds__(threads, blocks)
#define BN_KERNEL(threads) BN_CROWDED_KERNEL(threads, 1)
#define BN_PARAMETER const __grid_constant__

namespace bn::cuda {

BN_DEVICE int ThreadIndex() { return threadIdx.x; }
BN_DEVICE int BlockIndex() { return blockIdx.x; }
BN_DEVICE int BlockThreads() { return blockDim.x; }

BN_DEVICE char* SharedMemory() {
  extern __shared__ uint4 shared_memory[];
  return reinterpret_cast<char*>(shared_memory);
}

BN_DEVICE void SyncBlock() { __syncthreads(); }
// The same, for warps that reach it from different places in the code.
BN_DEVICE void SyncRoles() { asm volatile("barrier.sync 0;" ::: "memory"); }
BN_DEVICE void SyncWarp() { __syncwarp(); }
BN_DEVICE bool AnyInBlock(bool value) { return __syncthreads_or(value); }

// This and `Poll` are only for a cooperative launch, which guarantees that all blocks are resident.
class GridBarrier {
 public:
  BN_DEVICE void Arrive() { token_ = cooperative_groups::this_grid().barrier_arrive(); }
  BN_DEVICE void Wait() { cooperative_groups::this_grid().barrier_wait(std::move(token_)); }

 private:
  cooperative_groups::grid_group::arrival_token token_{};
};

template <typename Attempt>
BN_DEVICE void Poll(Attempt succeeds) {
  while (!succeeds()) {
  }
}

// Swaps values between threads n and n ^ `distance`. The whole warp must call it.
BN_DEVICE uint32_t SwapInWarp(uint32_t value, int distance) {
  return __shfl_xor_sync(~0u, value, distance);
}

// A bit for each thread of the warp, all of which must call it.
BN_DEVICE uint32_t LanesWith(bool value) { return __ballot_sync(~0u, value); }

// Tells the compiler that the whole warp, which must call this, has the same value.
BN_DEVICE int SameInWarp(int value) { return __shfl_sync(~0u, value, 0); }

// Keeps the compiler from working the value out again in every loop. The whole warp must call it.
BN_DEVICE int KeptInRegister(int value) { return __shfl_sync(~0u, value, threadIdx.x); }

// Keeps the compiler from holding on to values that it has read from memory.
BN_DEVICE void ForgetMemory() { asm volatile("" ::: "memory"); }

BN_DEVICE int CountBits(uint32_t bits) { return __popc(bits); }

// One half of each word, side by side.
BN_DEVICE uint32_t LowerHalves(uint32_t a, uint32_t b) { return __byte_perm(a, b, 0x5410); }
BN_DEVICE uint32_t UpperHalves(uint32_t a, uint32_t b) { return __byte_perm(a, b, 0x7632); }

// Tells L2 whether data will be read again.
class CachePolicy {
 public:
  static BN_DEVICE CachePolicy Keep() {
    CachePolicy policy;
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy.bits));
    return policy;
  }
  static BN_DEVICE CachePolicy Drop() {
    CachePolicy policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy.bits));
    return policy;
  }
  static BN_DEVICE CachePolicy Hold() {
    CachePolicy policy;
    asm("createpolicy.fractional.L2::evict_last.b64 %0;" : "=l"(policy.bits));
    return policy;
  }
  uint64_t bits;
};

BN_DEVICE uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// ptxas 13.0 emits an illegal instruction for a copy with a cache policy, if it finds a uniform
// term in the shared address. This hides the terms, and clears only the block's rank in its
// cluster: 0.
BN_DEVICE uint32_t WholeSharedAddress(const void* pointer) {
  return SharedAddress(pointer) & 0xffffff;
}

// These copies take no registers and no L1 space, of which little is left beside shared memory.
// Like the stores below they do nothing unless `enabled`, which as a branch would keep the compiler
// from overlapping the work on neighbouring packets.
BN_DEVICE void StartPacketCopy(void* shared, const void* global, CachePolicy policy, bool enabled) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %3, 0;"
      "@p cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;}"
      :
      : "r"(WholeSharedAddress(shared)), "l"(global), "l"(policy.bits), "r"(int{enabled})
      : "memory");
}

BN_DEVICE void StartPacketCopyOrZeros(void* shared, const void* global, bool copies) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(SharedAddress(shared)), "l"(global), "r"(copies ? 16 : 0)
               : "memory");
}

// From `global + index * step`. Unless it `copies`, that need not be a valid address.
BN_DEVICE void StartPacketCopyOrZeros(void* shared, const void* global, uint32_t index,
                                      uint32_t step, bool copies) {
  asm volatile(
      "{.reg .pred p; .reg .b64 address; setp.eq.b32 p, %4, 0; mad.wide.u32 address, %2, %3, %1;"
      "cp.async.cg.shared.global [%0], [address], 16, p;}"
      :
      : "r"(SharedAddress(shared)), "l"(global), "r"(index), "r"(step), "r"(int{copies})
      : "memory");
}

template <typename Word>
BN_DEVICE void StartWordCopy(Word* shared, const void* global, CachePolicy policy, bool enabled) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %3, 0;"
      "@p cp.async.ca.shared.global.L2::cache_hint [%0], [%1], %4, %2;}"
      :
      : "r"(WholeSharedAddress(shared)), "l"(global), "l"(policy.bits), "r"(int{enabled}),
        "n"(sizeof(Word))
      : "memory");
}

BN_DEVICE void CloseCopyBatch() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kBatchesLeft>
BN_DEVICE void AwaitCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kBatchesLeft) : "memory");
}

BN_DEVICE void PrefetchToL2(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

// These leave `words` as they are unless `enabled`. The second is for data that no thread of the
// kernel writes, and may be moved freely.
BN_DEVICE void LoadPacket(const void* global, uint32_t (&words)[4], CachePolicy policy,
                          bool enabled) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %6, 0;"
      "@p ld.global.L1::no_allocate.L2::cache_hint.v4.b32 {%0, %1, %2, %3}, [%4], %5;}"
      : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
      : "l"(global), "l"(policy.bits), "r"(int{enabled}));
}
BN_DEVICE void LoadConstantPacket(const void* global, uint32_t (&words)[4], bool enabled) {
  asm("{.reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.nc.v4.b32 {%0, %1, %2, %3}, [%4];}"
      : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
      : "l"(global), "r"(int{enabled}));
}

BN_DEVICE void StoreByte(void* global, uint32_t byte, CachePolicy policy, bool enabled) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %3, 0; @p st.global.L2::cache_hint.u8 [%0], %1, %2;}"
               :
               : "l"(global), "r"(byte), "l"(policy.bits), "r"(int{enabled}));
}

// At `global + index * step`, which takes one instruction.
BN_DEVICE void StoreWord(void* global, uint32_t index, uint32_t step, uint32_t word, bool enabled) {
  asm volatile(
      "{.reg .pred p; .reg .b64 address; setp.ne.b32 p, %4, 0; mad.wide.u32 address, %1, %2, %0;"
      "@p st.global.b32 [address], %3;}"
      :
      : "l"(global), "r"(index), "r"(step), "r"(word), "r"(int{enabled}));
}

BN_DEVICE void StorePacket(void* global, const uint32_t (&words)[4], CachePolicy policy,
                           bool enabled) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %6, 0;"
      "@p st.global.L2::cache_hint.v4.b32 [%0], {%1, %2, %3, %4}, %5;}"
      :
      : "l"(global), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "l"(policy.bits),
        "r"(int{enabled}));
}

// Other blocks see all 16 bytes or none. Vector accesses promise that only for each word.
BN_DEVICE void StoreAtomically(void* global, const uint32_t (&words)[4]) {
  asm volatile(
      "{.reg .b64 low, high; .reg .b128 all;"
      "mov.b64 low, {%1, %2}; mov.b64 high, {%3, %4}; mov.b128 all, {low, high};"
      "st.relaxed.gpu.global.b128 [%0], all;}"
      :
      : "l"(global), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
      : "memory");
}

BN_DEVICE void LoadAtomically(const void* global, uint32_t (&words)[4], bool enabled) {
  asm volatile(
      "{.reg .pred p; .reg .b64 low, high; .reg .b128 all; setp.ne.b32 p, %5, 0;"
      "mov.b64 low, {%0, %1}; mov.b64 high, {%2, %3}; mov.b128 all, {low, high};"
      "@p ld.relaxed.gpu.global.b128 all, [%4];"
      "mov.b128 {low, high}, all; mov.b64 {%0, %1}, low; mov.b64 {%2, %3}, high;}"
      : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
      : "l"(global), "r"(int{enabled})
      : "memory");
}

// The tensor cores' operations, in the layouts that PTX gives them. The whole warp must call them.
// Thread n names row n % 8 of matrix n / 8, and gets a word of each of the four.
template <bool kTransposed>
BN_DEVICE void LoadMatrices(const void* shared, uint32_t (&words)[4]) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(SharedAddress(shared))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(SharedAddress(shared))
                 : "memory");
  }
}

#define BN_MULTIPLY_ADD(name, shape_and_types)                                              \
  BN_DEVICE void name(const uint32_t (&a)[4], uint32_t b0, uint32_t b1, float (&sums)[4]) { \
    asm("mma.sync.aligned." shape_and_types                                                 \
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                  \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                        \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                    \
  }
BN_MULTIPLY_ADD(MultiplyAddHalves, "m16n8k16.row.col.f32.f16.f16.f32")
BN_MULTIPLY_ADD(MultiplyAddBFloat16s, "m16n8k16.row.col.f32.bf16.bf16.f32")
BN_MULTIPLY_ADD(MultiplyAddTensorFloats, "m16n8k8.row.col.f32.tf32.tf32.f32")
#undef BN_MULTIPLY_ADD

// Unlike fmaxf and fminf, these hand a NaN on.
BN_DEVICE float Larger(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
BN_DEVICE float Smaller(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// Never contracted into a fused multiply-add.
BN_DEVICE float RoundedProduct(float a, float b) { return __fmul_rn(a, b); }

// Each within about one unit in the last place, for normal numbers.
BN_DEVICE float FastReciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}
BN_DEVICE float FastExp2(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

BN_DEVICE float FloatFromBits(uint32_t bits) { return __uint_as_float(bits); }
BN_DEVICE uint32_t BitsOfFloat(float value) { return __float_as_uint(value); }

BN_DEVICE float FloatFromHalfBits(uint16_t bits) { return __half2float(__ushort_as_half(bits)); }

BN_DEVICE uint32_t RoundToHalfPair(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
BN_DEVICE uint32_t RoundToBFloat16Pair(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// The tensor cores would cut the lower bits off instead.
BN_DEVICE uint32_t RoundToTensorFloat(float value) {
  uint32_t bits;
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
#endif
  return bits & 0xffffe000;
}

BN_DEVICE uint32_t HalvesExceed(uint32_t a, uint32_t b) {
  return __hgt2_mask(reinterpret_cast<const __half2&>(a), reinterpret_cast<const __half2&>(b));
}
BN_DEVICE uint32_t BFloat16sExceed(uint32_t a, uint32_t b) {
  return __hgt2_mask(reinterpret_cast<const __nv_bfloat162&>(a),
                     reinterpret_cast<const __nv_bfloat162&>(b));
}

// Each half of a word, as `Larger` and `Smaller` would.
#define BN_PAIRWISE(name, instruction)                  \
  BN_DEVICE uint32_t name(uint32_t a, uint32_t b) {     \
    asm(instruction " %0, %0, %1;" : "+r"(a) : "r"(b)); \
    return a;                                           \
  }
BN_PAIRWISE(LargerHalves, "max.NaN.f16x2")
BN_PAIRWISE(SmallerHalves, "min.NaN.f16x2")
BN_PAIRWISE(LargerBFloat16s, "max.NaN.bf16x2")
BN_PAIRWISE(SmallerBFloat16s, "min.NaN.bf16x2")
#undef BN_PAIRWISE

// Loads the kernel, and lets it use all of a multiprocessor's shared memory.
template <typename Parameters>
void LoadKernel(void (*kernel)(Parameters), const DeviceLimits& device) {
  Check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             device.shared_bytes),
        "load a batch-norm kernel");
}

template <typename Parameters>
void Launch(void (*kernel)(Parameters), const Parameters& parameters, const Grid& grid,
            void* stream) {
  cudaLaunchAttribute cooperative{};
  cooperative.id = cudaLaunchAttributeCooperative;
  cooperative.val.cooperative = 1;
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(grid.blocks);
  config.blockDim = dim3(grid.threads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = static_cast<cudaStream_t>(stream);
  config.attrs = &cooperative;
  config.numAttrs = grid.cooperative ? 1 : 0;
  Check(cudaLaunchKernelEx(&config, kernel, parameters), "launch a batch-norm kernel");
}

}  // namespace bn::cuda
