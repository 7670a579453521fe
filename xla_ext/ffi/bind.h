// Turns a function of a Call into an XLA FFI handler.
#pragma once

#include "ffi/call.h"

struct XLA_FFI_CallFrame;
struct XLA_FFI_Error;

namespace jax_ops {

using Handler = void(const Call&);
using Entry = XLA_FFI_Error*(XLA_FFI_CallFrame*);

// kHost handlers get no stream. The emulator runs every handler that way.
enum class Side { kDevice, kHost };

XLA_FFI_Error* dispatch(Handler* handler, Side side, XLA_FFI_CallFrame* frame);

template <Handler* kHandler, Side kSide>
XLA_FFI_Error* entry(XLA_FFI_CallFrame* frame) {
  return dispatch(kHandler, kSide, frame);
}

}  // namespace jax_ops
