// The memory that a handler is given in place of XLA's.
#pragma once

#include "ffi/bind.h"

namespace emulator {

// Gives every buffer an allocation of exactly its size, which AddressSanitizer can fence. Results
// start as NaN, so an element that no thread writes fails its comparison.
void run_on_copies(jax_ops::Handler* handler, jax_ops::Call& call);

// Drops the first axis of every buffer. Each then reads as zeros and takes memory only where it is
// written, and an access that misses it by more than a vector behind, or a page before, is fatal.
void run_on_blank_buffers(jax_ops::Handler* handler, jax_ops::Call& call);

}  // namespace emulator
