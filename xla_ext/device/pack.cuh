// A few adjacent elements in registers, and the ways to load and store them.
#pragma once

#include "base/integer.h"
#include "base/types.h"
#include "device/intrinsics.cuh"

namespace jax_ops {

template <typename T>
inline constexpr bool kIsHalf = std::is_same_v<T, f16> || std::is_same_v<T, bf16>;

// What arithmetic on T is done in.
template <typename T>
using Value = std::conditional_t<kIsHalf<T>, float, T>;

// The elements of T in the widest access.
template <typename T>
inline constexpr int kVectorOf = kVectorBytes / sizeof(T);

// Elements are held as 32-bit words, so a pack in flight costs no more registers than its bytes.
// Element indices must be known at compile time.
template <typename T, int N>
struct Pack {
  static constexpr int kBytes = N * sizeof(T);
  static constexpr int kWords = (kBytes + 3) / 4;
  static constexpr int kAccess = kBytes < kVectorBytes ? kBytes : kVectorBytes;
  static constexpr int kBits = 8 * sizeof(T);
  using Bits = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;

  uint32_t words[kWords];

  JAX_OPS_DEVICE Bits bits(int i) const {
    if constexpr (kBits == 64) {
      return uint64_t{words[2 * i + 1]} << 32 | words[2 * i];
    } else {
      return words[i * kBits / 32] >> (i * kBits % 32) & (~0u >> (32 - kBits));
    }
  }

  // Element `i` must still be zero.
  JAX_OPS_DEVICE void set_bits(int i, Bits value) {
    if constexpr (kBits == 64) {
      words[2 * i] = static_cast<uint32_t>(value);
      words[2 * i + 1] = static_cast<uint32_t>(value >> 32);
    } else {
      words[i * kBits / 32] |= value << (i * kBits % 32);
    }
  }

  JAX_OPS_DEVICE Value<T> operator[](int i) const {
    if constexpr (std::is_same_v<T, bf16>) {
      return device::as_float(i % 2 ? words[i / 2] & 0xffff0000u : words[i / 2] << 16);
    } else if constexpr (std::is_same_v<T, f16>) {
      return device::widen_f16(static_cast<uint16_t>(words[i / 2] >> (i % 2 * 16)));
    } else if constexpr (std::is_floating_point_v<T>) {
      return device::as_float(bits(i));
    } else {
      return static_cast<T>(bits(i));
    }
  }

  // Rounds N values to T.
  static JAX_OPS_DEVICE Pack of(const Value<T>* values) {
    Pack pack{};
    JAX_OPS_UNROLL
    for (int i = 0; i < N; ++i) {
      if constexpr (kIsHalf<T>) {
        if (i % 2 == 0) pack.words[i / 2] = device::round_pair<T>(values[i], values[i + (N > 1)]);
      } else if constexpr (std::is_floating_point_v<T>) {
        pack.set_bits(i, device::as_bits(values[i]));
      } else {
        pack.set_bits(i, static_cast<std::make_unsigned_t<T>>(values[i]));
      }
    }
    return pack;
  }

  static JAX_OPS_DEVICE Pack repeat(Bits value) {
    Pack pack{};
    JAX_OPS_UNROLL
    for (int i = 0; i < N; ++i) {
      if constexpr (kBits < 32 && kBytes >= 4) {
        pack.words[i * kBits / 32] = value * (~0u / ((1u << kBits) - 1));
      } else {
        pack.set_bits(i, value);
      }
    }
    return pack;
  }

  JAX_OPS_DEVICE bool all_equal(Bits value) const {
    const Pack other = repeat(value);
    uint32_t differences = 0;
    JAX_OPS_UNROLL
    for (int i = 0; i < kWords; ++i) differences |= words[i] ^ other.words[i];
    return differences == 0;
  }

  static JAX_OPS_DEVICE bool aligned(const T* address) {
    return reinterpret_cast<uintptr_t>(address) % kAccess == 0;
  }

  static JAX_OPS_DEVICE Pack load(const T* from) {
    Pack pack;
    JAX_OPS_UNROLL
    for (int byte = 0; byte < kBytes; byte += kAccess) {
      device::read<kAccess>(reinterpret_cast<const char*>(from) + byte, pack.words + byte / 4);
    }
    return pack;
  }

  JAX_OPS_DEVICE void store(T* to) const {
    JAX_OPS_UNROLL
    for (int byte = 0; byte < kBytes; byte += kAccess) {
      device::write<kAccess>(reinterpret_cast<char*>(to) + byte, words + byte / 4);
    }
  }

  // Predicated, never a branch. A pack that is not loaded stays as it is.
  JAX_OPS_DEVICE void load_if(bool condition, const T* from) {
    JAX_OPS_UNROLL
    for (int byte = 0; byte < kBytes; byte += kAccess) {
      device::read_if<kAccess>(condition, reinterpret_cast<const char*>(from) + byte,
                               words + byte / 4);
    }
  }

  JAX_OPS_DEVICE void store_if(bool condition, T* to) const {
    JAX_OPS_UNROLL
    for (int byte = 0; byte < kBytes; byte += kAccess) {
      device::write_if<kAccess>(condition, reinterpret_cast<char*>(to) + byte, words + byte / 4);
    }
  }

  JAX_OPS_DEVICE void load_if(std::true_type, const T* from) { *this = load(from); }
  JAX_OPS_DEVICE void store_if(std::true_type, T* to) const { store(to); }

  static JAX_OPS_DEVICE Pack load_shared(const T* from) {
    Pack pack;
    device::read_shared<kBytes>(from, pack.words);
    return pack;
  }

  JAX_OPS_DEVICE void store_shared(T* to) const { device::write_shared<kBytes>(to, words); }

  // Elements [first, last) one by one, at any alignment; the others are zero.
  static JAX_OPS_DEVICE Pack load_each(const T* from, int first, int last) {
    Pack pack{};
    JAX_OPS_UNROLL
    for (int i = 0; i < N; ++i) {
      Pack<T, 1> one{};
      one.load_if(first <= i && i < last, from + i);
      pack.set_bits(i, sizeof(T) < 4 ? one.words[0] : one.bits(0));
    }
    return pack;
  }

  JAX_OPS_DEVICE void store_each(T* to, int first, int last) const {
    JAX_OPS_UNROLL
    for (int i = 0; i < N; ++i) {
      Pack<T, 1>::repeat(bits(i)).store_if(first <= i && i < last, to + i);
    }
  }

  // Elements [first, last) of an aligned pack, in one access if that is all of it.
  static JAX_OPS_DEVICE Pack load(const T* from, int first, int last) {
    if (JAX_OPS_LIKELY(first <= 0 && last >= N)) return load(from);
    return load_each(from, first, last);
  }

  JAX_OPS_DEVICE void store(T* to, int first, int last) const {
    if (JAX_OPS_LIKELY(first <= 0 && last >= N)) return store(to);
    store_each(to, first, last);
  }

  // The first `count` elements of this pack, followed by the remaining ones of `other`.
  JAX_OPS_DEVICE Pack spliced(int count, Pack other) const {
    JAX_OPS_UNROLL
    for (int i = 0; i < kWords; ++i) {
      const int own = count * kBits - 32 * i;
      const uint32_t theirs = own >= 32 ? 0 : ~0u << most(own, 0);
      other.words[i] = (words[i] & ~theirs) | (other.words[i] & theirs);
    }
    return other;
  }

  // Drops element 0 and appends `value`. It lets a rolled loop fill a pack.
  JAX_OPS_DEVICE void push(Bits value) {
    if constexpr (N == 1) {
      *this = repeat(value);
    } else if constexpr (kBits >= 32) {
      JAX_OPS_UNROLL
      for (int i = 0; i < kWords; ++i)
        words[i] = i + kBits / 32 < kWords ? words[i + kBits / 32] : 0;
      set_bits(N - 1, value);
    } else {
      static_assert(kBytes % 4 == 0);
      JAX_OPS_UNROLL
      for (int i = 0; i < kWords; ++i) {
        words[i] = device::funnel_right(words[i], i + 1 < kWords ? words[i + 1] : value, kBits);
      }
    }
  }
};

// N packs that lie apart in memory, numbered as one run of elements.
template <typename T, int V, int N>
struct Packs {
  Pack<T, V> of[N];

  JAX_OPS_DEVICE Value<T> operator[](int i) const { return of[i / V][i % V]; }
};

// How many of a pack's N elements exist, given how many are left in the array.
template <int N>
JAX_OPS_DEVICE int pack_count(int64_t left) {
  return static_cast<int>(clamped(left, 0, N));
}

template <typename T>
JAX_OPS_DEVICE Value<T> load_value(const T* from) {
  return Pack<T, 1>::load(from)[0];
}

template <typename T>
JAX_OPS_DEVICE void store_value(T* to, Value<T> value) {
  Pack<T, 1>::of(&value).store(to);
}

// For parameters, whose floating-point type is known only at run time; f64 mixes with nothing.
// With no branch on the type, several of these can be in flight at once.
template <typename Acc>
JAX_OPS_DEVICE Acc load_as(const void* data, Type type, int64_t index) {
  if constexpr (sizeof(Acc) == 8) {
    return load_value(static_cast<const Acc*>(data) + index);
  } else {
    const bool whole = type == Type::kF32;
    const uint16_t* halves = static_cast<const uint16_t*>(data) + (index << whole);
    const uint32_t low = whole ? load_value(halves) : 0, high = load_value(halves + whole);
    const float if_f16 = device::widen_f16(high), otherwise = device::as_float(high << 16 | low);
    return type == Type::kF16 ? if_f16 : otherwise;
  }
}

template <typename Acc>
JAX_OPS_DEVICE void store_as(void* data, Type type, int64_t index, Acc value) {
  if (sizeof(Acc) == 8 || type == Type::kF32) {
    store_value(static_cast<Acc*>(data) + index, value);
  } else if (type == Type::kF16) {
    store_value(static_cast<f16*>(data) + index, value);
  } else {
    store_value(static_cast<bf16*>(data) + index, value);
  }
}

}  // namespace jax_ops
