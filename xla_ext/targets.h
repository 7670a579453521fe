// Every custom call. Exported programs store these names, their slots and their attributes, so none
// of those may change its meaning. A call grows by slots at the end and by attributes, which the
// same handler takes as optional: when they are absent it does what it did without them.
#pragma once

#include "ffi/bind.h"

// TARGET(name, operator namespace, handler)
#define JAX_OPS_DEVICE_TARGETS(TARGET)                                      \
  TARGET("jax_ops_broadcast_v1", broadcast, handle)                         \
  TARGET("jax_ops_reduce_v1", reduce, handle)                               \
  TARGET("jax_ops_clip_v1", clip, handle_forward)                           \
  TARGET("jax_ops_clip_backward_v1", clip, handle_backward)                 \
  TARGET("jax_ops_snake_v1", snake, handle_forward)                         \
  TARGET("jax_ops_snake_backward_v1", snake, handle_backward)               \
  TARGET("jax_ops_uniform_v1", random, handle_uniform)                      \
  TARGET("jax_ops_dropout_v1", random, handle_dropout)                      \
  TARGET("jax_ops_split_v1", split, handle_split)                           \
  TARGET("jax_ops_join_v1", split, handle_join)                             \
  TARGET("jax_ops_dense_v1", dense, handle_forward)                         \
  TARGET("jax_ops_dense_input_gradient_v1", dense, handle_input_gradient)   \
  TARGET("jax_ops_dense_weight_gradient_v1", dense, handle_weight_gradient) \
  TARGET("jax_ops_dense_backward_v1", dense, handle_backward)               \
  TARGET("jax_ops_depthwise_v1", depthwise, handle_forward)                 \
  TARGET("jax_ops_depthwise_backward_v1", depthwise, handle_backward)

#define JAX_OPS_HOST_TARGETS(TARGET)                        \
  TARGET("jax_ops_host_split_v1", split, handle_host_split) \
  TARGET("jax_ops_host_join_v1", split, handle_host_join)

#define JAX_OPS_DECLARE(name, op, handler) \
  namespace jax_ops::op {                  \
  Handler handler;                         \
  }
JAX_OPS_DEVICE_TARGETS(JAX_OPS_DECLARE)
JAX_OPS_HOST_TARGETS(JAX_OPS_DECLARE)
#undef JAX_OPS_DECLARE
