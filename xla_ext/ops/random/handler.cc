#include "ffi/call.h"
#include "ops/random/plan.h"

namespace jax_ops::random {
namespace {

// Operands 0 and 1 are the key and the origin. `strides` has one entry for each axis of `shape`:
// how far apart its neighbours are in the whole array's stream.
Draws read_draws(const Call& call, const Instances& instances, Shape shape, Shape strides) {
  const Buffer &key = call.operand(0, "key"), &origin = call.operands[1];
  key.expect_type("key", Type::kU32);
  origin.expect_type("origin", Type::kU32);
  const Shape words = instances.inner("key", key, 1);
  require(1 <= words[0] && words[0] <= 1024, "a key of ", words[0], " words is not supported");
  Draws draws{static_cast<const uint32_t*>(key.data),
              static_cast<const uint32_t*>(origin.data),
              instances.stride("key", key, words),
              instances.stride("origin", origin, std::vector<int64_t>{2}),
              static_cast<int>(words[0]),
              {}};
  for (int i = 0; i < shape.rank(); ++i) {
    checked_product(shape.from_end(i), strides.from_end(i));
    draws.layout.add_outer(shape.from_end(i), strides.from_end(i));
  }
  return draws;
}

Bound read_bound(const Call& call, size_t slot, const char* name, const Instances& instances,
                 Shape shape, Type type) {
  const Buffer& buffer = call.operands[slot];
  if (!buffer) return {nullptr, call.real(name), 0, false, {}};
  buffer.expect_type(name, type);
  const Shape own = instances.inner(name, buffer, shape.rank());
  require(own.broadcasts_to(shape), name, " ", own, " does not broadcast to ", shape);
  return {buffer.data, 0, instances.stride(name, buffer, own), own.elements() > 1,
          Layout::broadcast(own, shape)};
}

}  // namespace

// (key, origin?, minval?, maxval?) -> (y). A bound that is left out is an attribute.
void handle_uniform(const Call& call) {
  call.expect_slots(4, 1, {.operands = {2, 3}, .results = {0}});
  const Buffer& y = call.result(0, "y");
  require(is_float(y.type), "y must be a floating-point array");
  const Shape strides = call.integers("strides");
  const Instances instances(y, strides.rank());
  const Shape shape = instances.inner("y", y, strides.rank());
  const Draws draws = read_draws(call, instances, shape, strides);
  const UniformArrays arrays{y.data, read_bound(call, 2, "minval", instances, shape, y.type),
                             read_bound(call, 3, "maxval", instances, shape, y.type)};
  const int chunk = kVectorBytes / y.element_bytes;
  launch(call.stream, make_plan(instances.count(), shape.elements(), chunk, kUniformChunks), draws,
         y.type, arrays);
}

// (key, origin?, x, rate?, residual?) -> (y, mask?). A rate that is left out is an attribute.
void handle_dropout(const Call& call) {
  call.expect_slots(5, 2, {.operands = {2, 4}, .results = {0}});
  const Buffer &x = call.operand(2, "x"), &rate = call.operands[3], &residual = call.operands[4];
  const Buffer &y = call.result(0, "y"), &mask = call.results[1];
  const Shape strides = call.integers("strides");
  const Instances instances(y, strides.rank());
  const Shape shape = instances.inner("y", y, strides.rank());
  rate.expect_type("rate", accumulator_type(x.type));
  residual.expect_type("residual", y.type);
  mask.expect_type("mask", Type::kBool);
  mask.expect_shape("mask", y.shape);
  const DropoutArrays arrays{x.data,
                             residual.data,
                             rate.data,
                             instances.stride("x", x, shape),
                             instances.stride("residual", residual, shape),
                             instances.stride("rate", rate, {}),
                             rate ? 0 : call.real("rate"),
                             y.data,
                             static_cast<uint8_t*>(mask.data)};
  const Draws draws = read_draws(call, instances, shape, strides);
  const Plan plan = make_plan(instances.count(), shape.elements(), kDropoutChunkElements,
                              dropout_chunks(y.element_bytes));
  launch(call.stream, plan, draws, x.type, y.type, arrays);
}

}  // namespace jax_ops::random
