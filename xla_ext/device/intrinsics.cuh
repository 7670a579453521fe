// Every intrinsic and line of PTX that the kernels use, except those in matrix.cuh and boxes.cuh.
// The host twin is tests/emulator/device/intrinsics.cuh.
#pragma once

#include "base/integer.h"
#include "base/types.h"

namespace jax_ops::device {

JAX_OPS_DEVICE int thread_index() { return threadIdx.x; }
JAX_OPS_DEVICE int thread_count() { return blockDim.x; }
JAX_OPS_DEVICE int block_index() { return blockIdx.x; }
JAX_OPS_DEVICE void sync_block() { __syncthreads(); }

template <typename T>
JAX_OPS_DEVICE T* shared() {
  extern __shared__ __align__(1024) unsigned char memory[];
  return reinterpret_cast<T*>(memory);
}

// All 32 lanes of a warp take part in these. Lanes, distances and masks count modulo 32, and a
// source below the first lane or above the last gives the caller's value.
template <typename T>
JAX_OPS_DEVICE T from_lane(T value, int lane) {
  return __shfl_sync(~0u, value, lane);
}

template <typename T>
JAX_OPS_DEVICE T from_lane_below(T value, int distance) {
  return __shfl_up_sync(~0u, value, distance);
}

template <typename T>
JAX_OPS_DEVICE T from_lane_above(T value, int distance) {
  return __shfl_down_sync(~0u, value, distance);
}

template <typename T>
JAX_OPS_DEVICE T from_lane_xor(T value, int mask) {
  return __shfl_xor_sync(~0u, value, mask);
}

JAX_OPS_DEVICE bool any_lane(bool condition) { return __any_sync(~0u, condition); }

// One aligned access of 1, 2, 4, 8 or 16 bytes. `read` is for global memory that the kernel does
// not write, `write` for global memory, and the *_shared pair for shared memory.
template <int kBytes>
JAX_OPS_DEVICE void read(const void* from, uint32_t* words) {
  if constexpr (kBytes == 16) {
    const uint4 v = __ldg(static_cast<const uint4*>(from));
    words[0] = v.x, words[1] = v.y, words[2] = v.z, words[3] = v.w;
  } else if constexpr (kBytes == 8) {
    const uint2 v = __ldg(static_cast<const uint2*>(from));
    words[0] = v.x, words[1] = v.y;
  } else if constexpr (kBytes == 4) {
    words[0] = __ldg(static_cast<const uint32_t*>(from));
  } else if constexpr (kBytes == 2) {
    words[0] = __ldg(static_cast<const uint16_t*>(from));
  } else {
    words[0] = __ldg(static_cast<const uint8_t*>(from));
  }
}

template <int kBytes>
JAX_OPS_DEVICE void read_shared(const void* from, uint32_t* words) {
  if constexpr (kBytes == 16) {
    const uint4 v = *static_cast<const uint4*>(from);
    words[0] = v.x, words[1] = v.y, words[2] = v.z, words[3] = v.w;
  } else if constexpr (kBytes == 8) {
    const uint2 v = *static_cast<const uint2*>(from);
    words[0] = v.x, words[1] = v.y;
  } else if constexpr (kBytes == 4) {
    words[0] = *static_cast<const uint32_t*>(from);
  } else if constexpr (kBytes == 2) {
    words[0] = *static_cast<const uint16_t*>(from);
  } else {
    words[0] = *static_cast<const uint8_t*>(from);
  }
}

template <int kBytes>
JAX_OPS_DEVICE void write_shared(void* to, const uint32_t* words) {
  if constexpr (kBytes == 16) {
    *static_cast<uint4*>(to) = {words[0], words[1], words[2], words[3]};
  } else if constexpr (kBytes == 8) {
    *static_cast<uint2*>(to) = {words[0], words[1]};
  } else if constexpr (kBytes == 4) {
    *static_cast<uint32_t*>(to) = words[0];
  } else if constexpr (kBytes == 2) {
    *static_cast<uint16_t*>(to) = words[0];
  } else {
    *static_cast<uint8_t*>(to) = words[0];
  }
}

// Vectors are written in PTX, since nvcc splits some stores of a `uint4` into words.
template <int kBytes>
JAX_OPS_DEVICE void write(void* to, const uint32_t* words) {
  if constexpr (kBytes == 16) {
    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(words[0]), "r"(words[1]),
                 "r"(words[2]), "r"(words[3]));
  } else if constexpr (kBytes == 8) {
    asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(to), "r"(words[0]), "r"(words[1]));
  } else {
    __builtin_assume(__isGlobal(to));
    write_shared<kBytes>(to, words);
  }
}

#define JAX_OPS_IF(operand, instruction) \
  "{.reg .pred p; setp.ne.b32 p, %" #operand ", 0; @p " instruction ";}"

// `read` and `write` under a predicate. A read that is not made leaves `words` as they are.
template <int kBytes>
JAX_OPS_DEVICE void read_if(bool condition, const void* from, uint32_t* words) {
  if constexpr (kBytes == 16) {
    asm volatile(JAX_OPS_IF(4, "ld.global.nc.v4.b32 {%0, %1, %2, %3}, [%5]")
                 : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
                 : "r"(int{condition}), "l"(from));
  } else if constexpr (kBytes == 8) {
    asm volatile(JAX_OPS_IF(2, "ld.global.nc.v2.b32 {%0, %1}, [%3]")
                 : "+r"(words[0]), "+r"(words[1])
                 : "r"(int{condition}), "l"(from));
  } else if constexpr (kBytes == 4) {
    asm volatile(JAX_OPS_IF(1, "ld.global.nc.b32 %0, [%2]")
                 : "+r"(words[0])
                 : "r"(int{condition}), "l"(from));
  } else if constexpr (kBytes == 2) {
    asm volatile(JAX_OPS_IF(1, "ld.global.nc.u16 %0, [%2]")
                 : "+r"(words[0])
                 : "r"(int{condition}), "l"(from));
  } else {
    asm volatile(JAX_OPS_IF(1, "ld.global.nc.u8 %0, [%2]")
                 : "+r"(words[0])
                 : "r"(int{condition}), "l"(from));
  }
}

template <int kBytes>
JAX_OPS_DEVICE void write_if(bool condition, void* to, const uint32_t* words) {
  if constexpr (kBytes == 16) {
    asm volatile(JAX_OPS_IF(0, "st.global.v4.b32 [%1], {%2, %3, %4, %5}")::"r"(int{condition}),
                 "l"(to), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
  } else if constexpr (kBytes == 8) {
    asm volatile(JAX_OPS_IF(0, "st.global.v2.b32 [%1], {%2, %3}")::"r"(int{condition}), "l"(to),
                 "r"(words[0]), "r"(words[1]));
  } else if constexpr (kBytes == 4) {
    asm volatile(JAX_OPS_IF(0, "st.global.b32 [%1], %2")::"r"(int{condition}), "l"(to),
                 "r"(words[0]));
  } else if constexpr (kBytes == 2) {
    asm volatile(JAX_OPS_IF(0, "st.global.u16 [%1], %2")::"r"(int{condition}), "l"(to),
                 "r"(words[0]));
  } else {
    asm volatile(JAX_OPS_IF(0, "st.global.u8 [%1], %2")::"r"(int{condition}), "l"(to),
                 "r"(words[0]));
  }
}

#undef JAX_OPS_IF

// Starts to bring an address to L2. Unlike a load in flight, that takes no register.
JAX_OPS_DEVICE void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// A barrier at which the block counts itself, and learns whether it is the last of `blocks`. That
// one can `read_fresh` whatever the others wrote before theirs.
JAX_OPS_DEVICE bool arrives_last(int* counter, int blocks) {
  __syncthreads();
  int before = -1;
  if (threadIdx.x == 0) {
    asm volatile("atom.acq_rel.gpu.global.add.s32 %0, [%1], 1;"
                 : "=r"(before)
                 : "l"(counter)
                 : "memory");
  }
  return __syncthreads_or(before == blocks - 1);
}

// An aligned vector of global memory that this kernel has written.
JAX_OPS_DEVICE void read_fresh(const void* from, uint32_t* words) {
  const uint4 v = __ldcg(static_cast<const uint4*>(from));
  words[0] = v.x, words[1] = v.y, words[2] = v.z, words[3] = v.w;
}

// The opposite of `keep`: what follows from it is worked out again in every round of a loop. That
// is cheaper than a spill, which only the code for Hopper has the registers to avoid.
JAX_OPS_DEVICE int thread_index_anew() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  return thread_index();
#else
  int index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
#endif
}

// Hides how a value was made, so that the compiler keeps it instead of working it out again in
// every round of a loop.
template <typename T>
JAX_OPS_DEVICE T* keep(T* pointer) {
  asm volatile("" : "+l"(pointer));
  return pointer;
}

JAX_OPS_DEVICE int keep(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

// `bytes` further on. Chained through an unrolled loop, it stops the compiler from holding a 64-bit
// offset in registers for each round.
template <typename T>
JAX_OPS_DEVICE T* advanced(T* pointer, int64_t bytes) {
  asm volatile("add.s64 %0, %0, %1;" : "+l"(pointer) : "l"(bytes));
  return pointer;
}

// Bits [shift, shift + 32) of the pair.
JAX_OPS_DEVICE uint32_t funnel_right(uint32_t low, uint32_t high, int shift) {
  return __funnelshift_r(low, high, shift);
}

JAX_OPS_DEVICE float as_float(uint32_t bits) { return __uint_as_float(bits); }
JAX_OPS_DEVICE uint32_t as_bits(float value) { return __float_as_uint(value); }
JAX_OPS_DEVICE double as_float(uint64_t bits) { return __longlong_as_double(bits); }
JAX_OPS_DEVICE uint64_t as_bits(double value) { return __double_as_longlong(value); }

JAX_OPS_DEVICE float widen_f16(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Two values, rounded to the nearest T and packed into a word.
template <typename T>
JAX_OPS_DEVICE uint32_t round_pair(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, f16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// The larger and the smaller, or NaN if either is. -0 is below +0.
JAX_OPS_DEVICE float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

JAX_OPS_DEVICE float min_or_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// a * b + c, rounded once, toward minus infinity.
JAX_OPS_DEVICE float fma_down(float a, float b, float c) { return __fmaf_rd(a, b, c); }
JAX_OPS_DEVICE double fma_down(double a, double b, double c) { return __fma_rd(a, b, c); }

JAX_OPS_DEVICE uint16_t round_down_f16(float value) {
  uint16_t bits;
  asm("cvt.rm.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

// Nibble i of `selector` picks byte i of the result from the eight of the pair.
JAX_OPS_DEVICE uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  return __byte_perm(low, high, selector);
}

// One special-function instruction each, good to about two units in the last place.
JAX_OPS_DEVICE float fast_exp(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x * 1.4426950408889634f));
  return y;
}

JAX_OPS_DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Likewise, but good only to about 2^-21 of the larger of x and 1.
JAX_OPS_DEVICE float fast_sin(float x) { return __sinf(x); }

}  // namespace jax_ops::device
