// The random stream, which docs/random.md defines. Stored results depend on every bit of it.
#pragma once

#include "device/pack.cuh"
#include "ops/random/plan.h"

namespace jax_ops::random {

inline constexpr uint32_t kUniformTag = 0x554e4946, kDropoutTag = 0x44524f50;  // "UNIF", "DROP"

// One instance's stream, as draws of type `Draw`.
template <typename Draw, uint32_t kTag>
class Philox {
 public:
  static constexpr int kPerBlock = kVectorOf<Draw>;
  using Block = Pack<Draw, kPerBlock>;

  JAX_OPS_DEVICE Philox(const Draws& draws, int64_t instance) : layout_(draws.layout) {
    const uint32_t* key = draws.key + instance * draws.key_stride;
    key_[0] = load_value(key);
    key_[1] = draws.key_words > 1 ? load_value(key + 1) : 0;
    JAX_OPS_ROLLED
    for (int i = 2; i < draws.key_words; ++i) rest_ = rest_ * kWeyl0 + load_value(key + i);
    if (draws.origin) {
      const uint32_t* origin = draws.origin + instance * draws.origin_stride;
      origin_ = uint64_t{load_value(origin + 1)} << 32 | load_value(origin);
    }
  }

  // Whether each chunk of the instance is a whole block, and they follow each other.
  JAX_OPS_DEVICE bool is_straight() const {
    return layout_.rank() == 1 && layout_.stride(0) == 1 && origin_ % kPerBlock == 0;
  }

  JAX_OPS_DEVICE Block draw_straight(int64_t first, int chunks_later) const {
    return block((origin_ + first) / kPerBlock + uint32_t(chunks_later));
  }

  // The draws of elements [element, element + count).
  JAX_OPS_DEVICE Block draw(int64_t element, int count) const {
    Layout::Place at = layout_.place(element);
    int64_t offset = layout_.offset(at);
    uint64_t index = origin_ + offset;
    const bool in_order = layout_.stride(0) == 1 && at.column + count <= layout_.size(0);
    if (JAX_OPS_LIKELY(in_order && index % kPerBlock == 0)) return block(index / kPerBlock);

    Block drawn{}, current{};
    uint64_t number = ~uint64_t{0};
    JAX_OPS_ROLLED
    for (int i = 0; i < kPerBlock; ++i) {
      if (i < count && index / kPerBlock != number) current = block(number = index / kPerBlock);
      typename Block::Bits bits = 0;
      JAX_OPS_UNROLL
      for (int e = 0; e < kPerBlock; ++e)
        bits = e == int(index % kPerBlock) ? current.bits(e) : bits;
      drawn.push(bits);
      offset = layout_.advance(at, offset);
      index = origin_ + offset;
    }
    return drawn;
  }

 private:
  static constexpr uint32_t kWeyl0 = 0x9e3779b9, kWeyl1 = 0xbb67ae85;

  // Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011).
  JAX_OPS_DEVICE Block block(uint64_t number) const {
    uint32_t c0 = static_cast<uint32_t>(number), c1 = number >> 32, c2 = rest_, c3 = kTag;
    JAX_OPS_UNROLL
    for (uint32_t round = 0; round < 10; ++round) {
      const uint64_t p0 = uint64_t{0xd2511f53} * c0, p1 = uint64_t{0xcd9e8d57} * c2;
      c0 = static_cast<uint32_t>(p1 >> 32) ^ c1 ^ (key_[0] + round * kWeyl0);
      c2 = static_cast<uint32_t>(p0 >> 32) ^ c3 ^ (key_[1] + round * kWeyl1);
      c1 = static_cast<uint32_t>(p1);
      c3 = static_cast<uint32_t>(p0);
    }
    return {{c0, c1, c2, c3}};
  }

  const Layout& layout_;
  uint32_t key_[2], rest_ = 0;
  uint64_t origin_ = 0;
};

}  // namespace jax_ops::random
