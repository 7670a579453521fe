// Turns a function of a Call into an XLA FFI handler.
#pragma once

#include "ffi/call.h"

struct XLA_FFI_CallFrame;
struct XLA_FFI_Error;

namespace jax_ops {

using Handler = void(const Call&);
using Entry = XLA_FFI_Error*(XLA_FFI_CallFrame*);

// A device's handler has two stages. kLoad comes before the program starts: a kernel that loads at
// its launch waits for every other stream, which can deadlock with a collective. kOnHost handlers
// get no stream, and the emulator runs every handler that way.
enum class Stage { kLoad, kOnDevice, kOnHost };

// Loads the kernels that the call would launch.
void rehearse(Handler* handler, Call& call);

XLA_FFI_Error* dispatch(Handler* handler, Stage stage, XLA_FFI_CallFrame* frame);

template <Handler* kHandler, Stage kStage>
XLA_FFI_Error* entry(XLA_FFI_CallFrame* frame) {
  return dispatch(kHandler, kStage, frame);
}

}  // namespace jax_ops
