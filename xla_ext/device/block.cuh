// A thread's place in its block, and places in the block's shared memory.
#pragma once

#include "device/intrinsics.cuh"

namespace jax_ops {

template <typename T = char>
JAX_OPS_DEVICE T* shared_at(int offset) {
  return reinterpret_cast<T*>(device::shared<char>() + offset);
}

// Opaque, or every address that follows from them would be held in a register throughout.
JAX_OPS_DEVICE int own_thread() { return device::keep(device::thread_index()); }
JAX_OPS_DEVICE int own_lane() { return own_thread() & (kWarp - 1); }

}  // namespace jax_ops
