// Moves a tile between global and shared memory in aligned vectors, wherever its lines begin.
#pragma once

#include "device/span.cuh"
#include "ops/conv/depthwise/tiled/plan.h"

namespace jax_ops::depthwise::tiled {

// Elements of shared memory that lie `step` apart.
template <typename T>
struct Strided {
  T* data;
  int step;

  JAX_OPS_DEVICE float operator[](int i) const {
    return Pack<T, 1>::load_shared(data + i * step)[0];
  }
  JAX_OPS_DEVICE void skip(int count) { data += count * step; }

  template <int N>
  JAX_OPS_DEVICE void write(const float (&values)[N]) const {
    JAX_OPS_UNROLL
    for (int i = 0; i < N; ++i) Pack<T, 1>::of(values + i).store_shared(data + i * step);
  }
};

// A window at one place in an array. Lines and columns count from the window's corner.
template <typename T, bool kChannelsLast>
class Window {
 public:
  // `row` counts through the instances that the array has.
  JAX_OPS_DEVICE Window(const TiledWindow& shape, int64_t row, int channel, int position,
                        int channels, int length)
      : shape_(shape) {
    const int line = kChannelsLast ? position : channel, lines = kChannelsLast ? length : channels;
    const int column = kChannelsLast ? channel : position;
    pitch_ = kChannelsLast ? channels : length;
    offset_ = (row * lines + line) * pitch_ + column;
    corner_ = shape.start + (offset_ & (V - 1));
    first_line_ = -line, lines_ = lines;
    first_ = -column, end_ = pitch_ - column;
  }

  // Every `step`th position of a channel.
  JAX_OPS_DEVICE Strided<T> at(int channel, int position, int step) const {
    if (kChannelsLast) return {staged(position, channel), step * shape_.pitch};
    return {staged(channel, position), step};
  }

  // Starts the copies, with zeros for what lies outside the array.
  JAX_OPS_DEVICE void load(const void* data) const {
    const T* array = static_cast<const T*>(data);
    each_vector(array, [&](int line, int column, const T* from, T* to) {
      if (has_line(line) && first_ <= column && column <= end_ - V)
        device::cp_async<kVectorBytes>(to, from, true);
      if (!has_line(line) || column <= first_ - V || end_ <= column) Vector{}.store_shared(to);
    });
    each_edge(first_, end_, [&](int line, int column) {
      Vector::load_each(array + place(line, column), first_ - column, end_ - column)
          .store_shared(staged(line, column));
    });
  }

  JAX_OPS_DEVICE void store(void* data) const {
    T* array = static_cast<T*>(data);
    const int first = most(first_, 0), end = most(least(end_, columns()), first);
    each_vector(array, [&](int line, int column, T* to, const T* from) {
      Vector::load_shared(from).store_if(has_line(line) && first <= column && column <= end - V,
                                         to);
    });
    each_edge(first, end, [&](int line, int column) {
      Vector::load_shared(staged(line, column))
          .store_each(array + place(line, column), first - column, end - column);
    });
  }

 private:
  static constexpr int V = kVectorOf<T>;
  using Vector = Pack<T, V>;

  JAX_OPS_DEVICE int lines() const { return kChannelsLast ? shape_.positions : shape_.channels; }
  JAX_OPS_DEVICE int columns() const { return kChannelsLast ? shape_.channels : shape_.positions; }
  JAX_OPS_DEVICE bool has_line(int line) const { return unsigned(line - first_line_) < lines_; }
  JAX_OPS_DEVICE int shift(int line) const { return (corner_ + line * shape_.pitch) & (V - 1); }

  JAX_OPS_DEVICE int64_t place(int line, int column) const {
    return offset_ + int64_t{line} * pitch_ + column;
  }

  JAX_OPS_DEVICE T* staged(int line, int column) const {
    return device::shared<T>() + (corner_ + line * shape_.pitch + column);
  }

  template <typename Element, typename Use>
  JAX_OPS_DEVICE void each_vector(Element* array, Use use) const {
    const int64_t step_bytes = int64_t{shape_.step} * (kChannelsLast ? pitch_ : 1) * sizeof(T);
    JAX_OPS_ROLLED
    for (int i = device::thread_index(); i < shape_.strands; i += device::thread_count()) {
      auto [line, vector] = shape_.strands_per_line.divide(i);
      int column = vector * V - shift(line);
      Element* global = array + place(line, column);
      T* local = staged(line, column);
      JAX_OPS_ROLLED
      for (int& position = kChannelsLast ? line : column; position < shape_.positions;
           position += shape_.step) {
        use(line, column, global, local);
        global = device::advanced(global, step_bytes);
        local += shape_.step * (kChannelsLast ? shape_.pitch : 1);
      }
    }
  }

  // The vectors that `first` or `end` cuts in two. They have a loop of their own, so that few warps
  // pay for single elements, and none waits for them before its other copies have started.
  template <typename Use>
  JAX_OPS_DEVICE void each_edge(int first, int end, Use use) const {
    if (!shape_.ragged) return;
    JAX_OPS_ROLLED
    for (int i = device::thread_index(); i < 2 * lines(); i += device::thread_count()) {
      const int line = i >> 1, cut = i & 1 ? end : first;
      const int column = ((cut + shift(line)) & -V) - shift(line);
      if (column == cut || (i & 1 && column < first)) continue;
      if (has_line(line) && -V < column && column < columns()) use(line, column);
    }
  }

  const TiledWindow& shape_;
  int64_t offset_;  // of the corner in the array
  int corner_;      // and in shared memory
  int pitch_;
  int first_line_, first_, end_;  // the array's bounds
  unsigned lines_;
};

}  // namespace jax_ops::depthwise::tiled
