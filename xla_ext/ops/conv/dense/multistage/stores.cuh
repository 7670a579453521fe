// Takes an fprop's sums from shared memory through the epilogue to y.
#pragma once

#include <utility>

#include "ops/conv/dense/common/warpgroup.cuh"
#include "ops/conv/dense/multistage/weights.cuh"
#include "ops/conv/epilogue.cuh"

namespace jax_ops::dense::multistage {

// Where the tile's first row of a column goes, and which rows land in y.
struct alignas(16) Destination {
  int64_t offset;
  Range rows;
};

// A thread has kBatch packs of each source on their way.
template <typename T, int N, int kBatch>
struct Stores {
  const Fprop& p;
  const FpropPlan& plan;

  JAX_OPS_DEVICE Destination* destinations() const {
    return reinterpret_cast<Destination*>(device::shared<char>() + plan.table_offset);
  }
  JAX_OPS_DEVICE float* biases() const { return reinterpret_cast<float*>(destinations() + N); }

  JAX_OPS_DEVICE bool is_bare() const { return p.epilogue.is_bare() && !p.sources; }

  // Each of the first N threads prepares one column.
  JAX_OPS_DEVICE float fetch_bias(const Corner& at, int first_column) const {
    const Column mine(plan.kinds, p.y.channels_last(), first_column, device::thread_index_anew());
    if (!p.epilogue.bias.data || p.fold || device::thread_index_anew() >= N || !mine.exists)
      return 0;
    return load_bias<float>(p.epilogue, at.instance, at.group * p.outs + mine.out);
  }

  JAX_OPS_DEVICE void prepare(const Corner& at, int first_column, float bias) const {
    if (device::thread_index_anew() >= N) return;
    const Column mine(plan.kinds, p.y.channels_last(), first_column, device::thread_index_anew());
    const int64_t position = at.window * p.out_stride + mine.phase + p.out_offset;
    // Only the first and the last window can land outside y.
    const int first = position < 0;
    int end = least<int64_t>(p.count - at.window, plan.rows);
    end -= position + (end - 1) * p.out_stride >= p.y.length;
    destinations()[device::thread_index_anew()] = {
        p.y.offset(at.instance, at.row, at.group * p.outs + mine.out, position),
        {first, mine.exists ? most(end - first, 0) : 0}};
    biases()[device::thread_index_anew()] = bias;
  }

  template <int V>
  JAX_OPS_DEVICE SourceValues<Pack<T, V>> sources_at(int64_t offset, bool exist = true) const {
    SourceValues<Pack<T, V>> loaded{};
    load_sources(p.sources, offset, exist, loaded.factors, loaded.residual);
    return loaded;
  }

  template <int V>
  JAX_OPS_DEVICE void finish(float (&values)[V], int64_t offset,
                             const SourceValues<Pack<T, V>>& loaded) const {
    const auto store = pack_at<T, V>(offset);
    if (JAX_OPS_LIKELY(is_bare())) return store(p.y.data, values);
    jax_ops::finish<V>(p.epilogue, p.sources, loaded, values, store, p.y.data, p.preactivation);
  }

  template <int V>
  JAX_OPS_DEVICE void finish(float (&values)[V], int64_t offset) const {
    finish(values, offset, sources_at<V>(offset));
  }

  // The row and column of the chunk at which a thread begins.
  template <bool kDown>
  JAX_OPS_DEVICE std::pair<int, int> origin(int start) const {
    const int along = start & plan.stores.mask, across = start >> plan.stores.bits;
    if constexpr (kDown) return {across, along};
    const int row = along >> plan.inner_bits;
    return {row, ((across - row) << plan.inner_bits) + along};
  }

  // With channels first, a thread keeps its row and looks up each of its columns.
  template <int V>
  JAX_OPS_DEVICE void store_any(const float* staged, int first, int columns, int start) const {
    auto [row, column] = origin<false>(start);
    const int end = least(columns - first, 1 << plan.chunk_bits);
    const int64_t offset = row * plan.stores.row_stride;
    staged += row * plan.row_pitch;
    JAX_OPS_ROLLED
    for (; column < end; column += plan.stores.step) {
      const Destination to = destinations()[first + column];
      const float bias = biases()[first + column];
      float values[V];
      read_sums(plan, staged + column * plan.column_pitch, values);
      JAX_OPS_UNROLL
      for (int v = 0; v < V; ++v) values[v] += bias;
      if (to.rows.has(row)) finish(values, to.offset + offset);
    }
  }

  // Where its columns are evenly spaced in y, a thread keeps its place along y's contiguous axis,
  // and steps down the rows if that axis is the channels, or else across the outs.
  template <int V, bool kDown>
  JAX_OPS_DEVICE void store_plain(const float* staged, int first, int columns, int start) const {
    auto [row, column] = origin<kDown>(start);
    if (first + column >= columns) return;
    const Destination to = destinations()[first + column];
    const int step = plan.stores.step, pitch = plan.stores.pitch;
    if (kDown && row < to.rows.first) row += step;
    const int begin = kDown ? row : column;
    const int end = kDown              ? to.rows.first + to.rows.count
                    : to.rows.has(row) ? least(columns - first, 1 << plan.chunk_bits)
                                       : 0;
    const float *from = staged + row * plan.row_pitch + column * plan.column_pitch,
                *bias = biases() + first + column;
    const int64_t stride = plan.stores.stride;
    int64_t offset = to.offset + uint32_t(row) * uint64_t(plan.stores.row_stride);
    auto offsets = Pack<float, (kDown ? V : 1)>::load_shared(bias);
    const auto add_bias = [&](float* values) {
      if constexpr (!kDown) offsets = offsets.load_shared(bias);
      JAX_OPS_UNROLL
      for (int v = 0; v < V; ++v) values[v] += offsets[v * kDown];
      from += pitch, bias += step;
    };
    const auto read_next = [&](float* values) {
      const auto sums = Pack<float, V>::load_shared(from);
      JAX_OPS_UNROLL
      for (int v = 0; v < V; ++v) values[v] = sums[v];
      add_bias(values);
    };
    float values[V];
    if (!JAX_OPS_LIKELY(!plan.slice_bits && !p.sources)) {
      SourceValues<Pack<T, V>> loaded[kBatch] = {};
      JAX_OPS_ROLLED
      for (int i = begin, turn = 0; i < end; i += step, offset += stride, ++turn) {
        if (p.sources) {
          JAX_OPS_UNROLL
          for (int j = 1; j < kBatch; ++j) loaded[j - 1] = loaded[j];
          JAX_OPS_UNROLL
          for (int j = 0; j < kBatch && turn % kBatch == 0; ++j)
            loaded[j] = sources_at<V>(offset + j * stride, i + j * step < end);
        }
        read_sums(plan, from, values), add_bias(values), finish(values, offset, loaded[0]);
      }
      return;
    }
    // A turn's branches cost as much as a GELU, so it takes four sums, however they are stored.
    if (!JAX_OPS_LIKELY(p.epilogue.is_bare())) {
      constexpr int kPacks = 4 / V;
      JAX_OPS_ROLLED
      for (int i = begin; i < end; i += kPacks * step, offset += kPacks * stride) {
        const auto exists = [&](int j) { return j == 0 || i + j * step < end; };
        float four[4] = {};
        JAX_OPS_UNROLL
        for (int j = 0; j < kPacks; ++j) {
          if (exists(j)) read_next(four + j * V);
        }
        const auto store = from_registers<T, V>([&](T* array, auto visit) {
          JAX_OPS_UNROLL
          for (int j = 0; j < kPacks; ++j) visit(j, exists(j), array + offset + j * stride);
        });
        jax_ops::finish<4>(p.epilogue, four, store, p.y.data, p.preactivation);
      }
      return;
    }
    T* y = static_cast<T*>(p.y.data) + offset;
    JAX_OPS_UNROLL_BY_4
    for (int i = begin; i < end; i += step, y = device::advanced(y, stride * int{sizeof(T)})) {
      read_next(values);
      Pack<T, V>::of(values).store(y);
    }
  }

  // The taps are one chunk of columns.
  JAX_OPS_DEVICE void store_folded(const float* staged, const Corner& at) const {
    const int rows = least<int64_t>(p.count - at.window, plan.advance);
    const float bias = load_bias<float>(p.epilogue, at.instance, at.group);
    JAX_OPS_ROLLED
    for (int row = device::thread_index_anew(); row < rows; row += device::thread_count()) {
      float total[1] = {bias}, sum[1];
      JAX_OPS_ROLLED
      for (int tap = 0; tap < int(p.outs); ++tap) {
        read_sums(plan, staged + tap * (plan.column_pitch + int(p.fold)) + row, sum);
        total[0] += sum[0];
      }
      finish(total, p.y.offset(at.instance, at.row, at.group, at.window + row));
    }
  }

  template <int V>
  JAX_OPS_DEVICE void store(const float* staged, int first, int columns) const {
    int start = device::thread_index_anew() * V;
    if (p.y.channels_last()) return store_plain<V, true>(staged, first, columns, start);
    JAX_OPS_ROLLED
    do {
      plan.plain_stores ? store_plain<V, false>(staged, first, columns, start)
                        : store_any<V>(staged, first, columns, start);
    } while ((start += device::thread_count() * V) <= plan.stores.mask);
  }

  // Stores the chunk that begins at column `first` of the tile's `columns`.
  JAX_OPS_DEVICE void store(const float* staged, int first, int columns) const {
    plan.vector_stores ? store<4>(staged, first, columns) : store<1>(staged, first, columns);
  }
};

}  // namespace jax_ops::dense::multistage
