#include "ffi/bind.h"

#include <unordered_set>
#include <utility>

#include "base/integer.h"
#include "xla/ffi/api/ffi.h"

namespace jax_ops {
namespace {

namespace ffi = xla::ffi;

Type type_of(ffi::DataType type) {
  static constexpr std::pair<ffi::DataType, Type> kTypes[] = {
      {ffi::F16, Type::kF16},  {ffi::BF16, Type::kBF16}, {ffi::F32, Type::kF32},
      {ffi::F64, Type::kF64},  {ffi::S8, Type::kS8},     {ffi::S16, Type::kS16},
      {ffi::S32, Type::kS32},  {ffi::S64, Type::kS64},   {ffi::U8, Type::kU8},
      {ffi::U16, Type::kU16},  {ffi::U32, Type::kU32},   {ffi::U64, Type::kU64},
      {ffi::PRED, Type::kBool}};
  for (const auto& [theirs, ours] : kTypes) {
    if (theirs == type) return ours;
  }
  for (ffi::DataType packed :
       {ffi::DataType::S1, ffi::DataType::S2, ffi::DataType::S4, ffi::DataType::U1,
        ffi::DataType::U2, ffi::DataType::U4, ffi::DataType::F4E2M1FN}) {
    require(type != packed, "elements smaller than a byte are not supported");
  }
  require(ffi::ByteWidth(type) != 0, "the element type is not supported");
  return Type::kOpaque;
}

Buffer view(const ffi::AnyBuffer& buffer) {
  const auto extents = buffer.dimensions();
  const Buffer viewed{true, buffer.untyped_data(), type_of(buffer.element_type()),
                      static_cast<int>(ffi::ByteWidth(buffer.element_type())),
                      Shape(extents.begin(), extents.size())};
  // An empty array's other extents still multiply into strides.
  int64_t span = 1;
  for (int64_t extent : viewed.shape) span = checked_product(span, most<int64_t>(extent, 1));
  return viewed;
}

Buffer view(ffi::Result<ffi::AnyBuffer> buffer) { return view(*buffer); }

class XlaCall : public Call {
 public:
  XlaCall(ffi::RemainingArgs args, ffi::RemainingRets rets, ffi::Dictionary attributes)
      : attributes_(attributes) {
    operands = slots(args, "operand_slots");
    results = slots(rets, "result_slots");
    if (has("merged")) merge_pieces(args.size() + rets.size());
  }

  // What `merge_pieces` left out of the results must add nothing to their sums.
  void clear_unused() const {
#ifndef JAX_OPS_WITHOUT_KERNELS
    for (const auto& bytes : unused_) device::fill_zero(stream, bytes.data(), bytes.size());
#endif
  }

  void expect_aligned() const {
    for (const auto* buffers : {&operands, &results}) {
      for (const Buffer& buffer : *buffers) {
        require(reinterpret_cast<uintptr_t>(buffer.data) % kVectorBytes == 0 || !buffer.elements(),
                "a buffer is not aligned to ", kVectorBytes, " bytes", kExportAgain);
      }
    }
  }

  int64_t raw_integer(std::string_view name) const override { return attribute<int64_t>(name); }
  double real(std::string_view name) const override { return attribute<double>(name); }

  Shape integers(std::string_view name) const override {
    const auto values = attribute<ffi::Span<const int64_t>>(name);
    return Shape(values.begin(), values.size());
  }

  std::string_view raw_text(std::string_view name) const override {
    return attribute<std::string_view>(name);
  }

  bool has(std::string_view name) const override { return attributes_.contains(name); }

 private:
  template <typename T>
  T attribute(std::string_view name) const {
    const auto value = attributes_.get<T>(name);
    require(value.has_value(), "attribute ", name, " is missing or has the wrong type");
    return *value;
  }

  // XLA passes only the buffers that exist; the attribute has a 1 for each slot that they fill.
  template <typename Buffers>
  std::vector<Buffer> slots(const Buffers& buffers, std::string_view name) const {
    std::vector<Buffer> all;
    size_t next = 0;
    for (int64_t filled : integers(name)) {
      if (!filled) {
        all.emplace_back();
        continue;
      }
      auto buffer = buffers.template get<ffi::AnyBuffer>(next++);
      require(buffer.has_value(), name, " names more buffers than the call has");
      all.push_back(view(*buffer));
    }
    require(next == buffers.size(), name, " names fewer buffers than the call has");
    return all;
  }

  // On an Auto mesh each buffer begins with the same few axes, which count the device's pieces of
  // the call; see _core/auto_mesh.py. In memory each lies just outside the axis that `merged`
  // names, so the pieces are one array. For -1 it lies outside all others, and only its first entry
  // is used.
  void merge_pieces(size_t buffers) {
    const Shape merged = integers("merged");
    const size_t count = buffers ? merged.size() / buffers : 0;
    require(count && count * buffers == merged.size(), "merged does not fit the buffers");
    const bool is_uncut = has("uncut") && holds_all_pieces(integers("uncut"));
    shapes_.reserve(buffers);
    for (auto* side : {&operands, &results}) {
      for (Buffer& buffer : *side) {
        if (!buffer) continue;
        const Shape whole = buffer.shape;
        require(whole.size() >= count, "shape ", whole, " has no axes for its pieces");
        const Shape axes = merged.subspan(count * shapes_.size(), count);
        auto& shape = shapes_.emplace_back(whole.begin() + count, whole.end());
        for (size_t i = 0; i < count; ++i) {
          require(axes[i] < std::ssize(shape) && whole[i], "merged does not fit shape ", whole);
          if (axes[i] >= 0) shape[axes[i]] *= whole[i];
        }
        const std::span bytes(static_cast<char*>(buffer.data), buffer.bytes());
        buffer.shape = Shape(shape.data(), shape.size());
        if (side == &results && buffer.bytes() < std::ssize(bytes))
          unused_.push_back(bytes.subspan(buffer.bytes()));
      }
    }
    if (is_uncut) drop_halos();
  }

  // `uncut` is one of those axes, and the number of pieces that all devices together have on it.
  bool holds_all_pieces(Shape uncut) const {
    const auto first = std::ranges::find(operands, true, &Buffer::present);
    require(uncut.rank() == 2 && first != operands.end() && 0 <= uncut[0] &&
                uncut[0] < first->shape.rank(),
            "uncut does not fit the buffers");
    return first->shape[uncut[0]] == uncut[1];
  }

  // Such a device has no neighbour, so its halo is zeros. Kernels are faster without one.
  void drop_halos() {
    for (const auto& [name, side] :
         {std::pair{"halo_operands", &operands}, std::pair{"halo_results", &results}}) {
      const Shape flags = integers(name);
      require(flags.size() <= side->size(), name, " does not fit the buffers");
      for (size_t slot = 0; slot < flags.size(); ++slot) {
        if (!flags[slot]) continue;
        const Buffer halo = std::exchange((*side)[slot], {});
        if (side == &results) unused_.emplace_back(static_cast<char*>(halo.data), halo.bytes());
      }
    }
  }

  ffi::Dictionary attributes_;
  std::vector<std::vector<int64_t>> shapes_;
  std::vector<std::span<char>> unused_;
};

// A hash of all that a plan depends on: the types and shapes of the buffers, and the attributes.
uint64_t fingerprint(const XLA_FFI_CallFrame& frame) {
  uint64_t hash = 0;
  const auto add = [&](XLA_FFI_DataType type, const void* data, size_t count) {
    const std::string_view bytes(static_cast<const char*>(data),
                                 count * ffi::ByteWidth(ffi::DataType(type)));
    hash = hash * 1000003 + std::hash<std::string_view>{}(bytes);
  };
  for (const auto buffers :
       {std::span(frame.args.args, frame.args.size), std::span(frame.rets.rets, frame.rets.size)}) {
    for (const void* each : buffers) {
      const auto& buffer = *static_cast<const XLA_FFI_Buffer*>(each);
      hash += buffer.dtype;
      add(XLA_FFI_DataType_S64, buffer.dims, buffer.rank);
    }
  }
  for (int64_t i = 0; i < frame.attrs.size; ++i) {
    if (frame.attrs.types[i] == XLA_FFI_AttrType_SCALAR) {
      const auto& scalar = *static_cast<const XLA_FFI_Scalar*>(frame.attrs.attrs[i]);
      add(scalar.dtype, scalar.value, 1);
    } else if (frame.attrs.types[i] == XLA_FFI_AttrType_ARRAY) {
      const auto& array = *static_cast<const XLA_FFI_Array*>(frame.attrs.attrs[i]);
      add(array.dtype, array.data, array.size);
    } else if (frame.attrs.types[i] == XLA_FFI_AttrType_STRING) {
      const auto& text = *static_cast<const XLA_FFI_ByteSpan*>(frame.attrs.attrs[i]);
      add(XLA_FFI_DataType_U8, text.ptr, text.len);
    }
  }
  return hash;
}

// All handlers of a stage share one binding, so the call in progress goes beside it.
thread_local Handler* current = nullptr;
thread_local const XLA_FFI_CallFrame* current_frame = nullptr;

ffi::Error run(Stage stage, device::StreamHandle* stream, ffi::RemainingArgs args,
               ffi::RemainingRets rets, ffi::Dictionary attributes) {
  try {
    XlaCall call(args, rets, attributes);
    if (stage == Stage::kOnDevice) call.expect_aligned();
    call.stream.handle = stream;
    stage == Stage::kLoad ? rehearse(current, call) : current(call);
    if (stage != Stage::kLoad) call.clear_unused();
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(std::string("jax_ops: ") + error.what());
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("jax_ops: ") + error.what());
  }
}

// XLA initializes each call before every execution, and only the first needs a rehearsal.
ffi::Error load(int32_t device, ffi::RemainingArgs args, ffi::RemainingRets rets,
                ffi::Dictionary attributes) {
  constexpr size_t kMostCalls = 1 << 16;
  thread_local std::unordered_set<uint64_t> loaded;
  const uint64_t key = fingerprint(*current_frame) + (uintptr_t(current) << 8) + device;
  if (loaded.contains(key)) return ffi::Error::Success();
  const ffi::Error error = run(Stage::kLoad, nullptr, args, rets, attributes);
  if (loaded.size() == kMostCalls) loaded.clear();
  if (error.success()) loaded.insert(key);
  return error;
}

XLA_FFI_DEFINE_HANDLER(kLoad, load,
                       ffi::Ffi::Bind<ffi::ExecutionStage::kInitialize>()
                           .Ctx<ffi::DeviceOrdinal>()
                           .RemainingArgs()
                           .RemainingRets()
                           .Attrs(),
                       {ffi::Traits::kCmdBufferCompatible});

XLA_FFI_DEFINE_HANDLER(kOnDevice, [](auto... all) { return run(Stage::kOnDevice, all...); },
                       ffi::Ffi::Bind()
                           .Ctx<ffi::PlatformStream<device::StreamHandle*>>()
                           .RemainingArgs()
                           .RemainingRets()
                           .Attrs(),
                       {ffi::Traits::kCmdBufferCompatible});

XLA_FFI_DEFINE_HANDLER(
    kOnHost, [](auto... all) { return run(Stage::kOnHost, nullptr, all...); },
    ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs());

}  // namespace

void rehearse(Handler* handler, Call& call) {
  // XLA need not have placed the buffers yet, and a handler takes a null one for absent.
  alignas(kVectorBytes) static char nowhere;
  const std::vector<Buffer> operands = call.operands, results = call.results;
  for (auto* buffers : {&call.operands, &call.results}) {
    for (Buffer& buffer : *buffers) buffer.data = buffer.bytes() ? &nowhere : buffer.data;
  }
  call.stream.only_loads = true;
  handler(call);
  call.stream.only_loads = false, call.operands = operands, call.results = results;
}

XLA_FFI_Error* dispatch(Handler* handler, Stage stage, XLA_FFI_CallFrame* frame) {
  current = handler, current_frame = frame;
  return (stage == Stage::kLoad ? kLoad : stage == Stage::kOnDevice ? kOnDevice : kOnHost)(frame);
}

}  // namespace jax_ops
