// Takes a warp's sums to y, by way of shared memory that it has to itself.
#pragma once

#include <array>

#include "ops/conv/dense/sm90_specialized/producer.cuh"
#include "ops/conv/epilogue.cuh"

namespace jax_ops::dense::sm90_specialized {

// Calls `visit` with `index` as a constant, which can pick registers.
template <int kFirst, int kEnd, typename Visit>
JAX_OPS_DEVICE void visit_case(int index, Visit visit) {
  if constexpr (kEnd - kFirst == 1) {
    visit(std::integral_constant<int, kFirst>{});
  } else {
    constexpr int kMiddle = (kFirst + kEnd) / 2;
    index < kMiddle ? visit_case<kFirst, kMiddle>(index, visit)
                    : visit_case<kMiddle, kEnd>(index, visit);
  }
}

template <typename T, int N, int kTiles>
class WarpStores {
  static constexpr int kBytes = sizeof(T), kWindows = 16 * kTiles,
                       kColumns = least(N, kChunkColumns);
  static constexpr int kRounds = ceil_div(N, kWarp), kNowhere = -(1 << 30);

  // A result lies at the sum of its window's and its column's offsets, if their positions add up
  // to one in y.
  struct alignas(8) Place {
    int offset, position;
  };

 public:
  using Sums = float[kTiles][N / 2];

  JAX_OPS_DEVICE WarpStores(const Plan& plan, const Ring& ring)
      : plan_(plan),
        out_(plan.stores),
        lane_(ring.lane),
        memory_(device::shared<char>() + plan.stores_offset + ring.warp * plan.warp_bytes) {}

  // A lane has every 32nd column, as it was read: to widen it would be to wait for it.
  using Biases = std::array<uint32_t, kRounds>;

  JAX_OPS_DEVICE Biases fetch_biases(int instance, int group, int first, bool wanted) const {
    const Operand& bias = out_.epilogue.bias;
    Biases own{};
    JAX_OPS_UNROLL
    for (int i = 0; i < kRounds; ++i) {
      const Column column = column_of(first, i);
      const int64_t index = instance * bias.instance_stride + group * plan_.outs + column.out;
      const bool reads = wanted && bias.data && column.exists;
      device::read_if<4>(reads && bias.type == Type::kF32, bias.of<float>(0) + index, &own[i]);
      device::read_if<2>(reads && bias.type != Type::kF32, bias.of<uint16_t>(0) + index, &own[i]);
    }
    return own;
  }

  JAX_OPS_DEVICE void set_columns(int group, int first, const Biases& own) const {
    device::sync_warp();
    JAX_OPS_UNROLL
    for (int i = 0; i < kRounds; ++i) {
      const Column column = column_of(first, i);
      const int index = i * kWarp + lane_;
      if (index >= N) break;
      columns()[index] = {column.exists ? (group * plan_.outs + column.out) * out_.channel_stride +
                                              column.phase * out_.position_stride
                                        : 0,
                          column.exists ? column.phase : kNowhere};
      biases()[out_.place_of(index)] =
          out_.epilogue.bias.type == Type::kF16
              ? device::widen_f16(own[i])
              : device::as_float(own[i] << (out_.epilogue.bias.type == Type::kF32 ? 0 : 16));
    }
    device::sync_warp();
  }

  JAX_OPS_DEVICE void start_from_bias(Sums& sums) const {
    JAX_OPS_UNROLL
    for (int j = 0; j < N / 8; ++j) {
      const auto pair = Pack<float, 2>::load_shared(biases() + 8 * j + lane_ % 4 * 2);
      JAX_OPS_UNROLL
      for (int i = 0; i < 4 * kTiles; ++i) sums[i / 4][4 * j + i % 4] = pair[i % 2];
    }
  }

  JAX_OPS_DEVICE void store(const Sums& sums, int instance, int first_window, int columns) const {
    if (out_.adjacent)
      return JAX_OPS_LIKELY(!out_.sources) ? store_directly<false>(sums, instance, first_window)
                                           : store_directly<true>(sums, instance, first_window);
    device::sync_warp();
    windows()[lane_] = place_of(first_window + lane_);
    JAX_OPS_ROLLED
    for (bool is_last = !out_.preactivation;; is_last = true) {
      char* y = static_cast<char*>(is_last ? out_.y : out_.preactivation) +
                instance * out_.instance_stride * kBytes;
      JAX_OPS_ROLLED
      for (int first = 0; first < columns; first += kColumns) {
        device::sync_warp();
        const int count = least(columns - first, kColumns);
        if (JAX_OPS_LIKELY((out_.epilogue.is_bare() && !out_.sources) || !is_last)) {
          out_.channels_last ? stage<true>(sums, first) : stage<false>(sums, first);
        } else {
          if (out_.sources) fetch_sources(instance, first, count);
          stage_finished(sums, first);
        }
        device::sync_warp();
        if (out_.bytes == kVectorBytes) {
          drain<kVectorBytes>(y, first_window, first, count);
        } else {
          kBytes == 4 || out_.bytes == 4 ? drain<4>(y, first_window, first, count)
                                         : drain<kBytes>(y, first_window, first, count);
        }
      }
      if (is_last) break;
    }
  }

 private:
  JAX_OPS_DEVICE Place* windows() const { return reinterpret_cast<Place*>(memory_); }
  JAX_OPS_DEVICE Place* columns() const { return windows() + kWarp; }
  JAX_OPS_DEVICE float* biases() const { return reinterpret_cast<float*>(columns() + N); }
  JAX_OPS_DEVICE char* staged() const { return reinterpret_cast<char*>(biases() + N); }

  JAX_OPS_DEVICE Column column_of(int first, int round) const {
    return {plan_.weights.kinds, out_.channels_last, first, round * kWarp + lane_};
  }

  JAX_OPS_DEVICE Place place_of(int index) const {
    const auto [row, window] = plan_.x.count.divide(index);
    const int position = window * out_.out_stride + out_.out_offset;
    return {int(unsigned(row) * out_.batch_stride + unsigned(position) * out_.position_stride),
            row < plan_.x.batch ? position : kNowhere};
  }

  JAX_OPS_DEVICE bool lands(Place a, Place b) const {
    return unsigned(a.position + b.position) < unsigned(out_.length);
  }

  // Of the whole epilogue, this has only a residual.
  template <bool kAdds>
  JAX_OPS_DEVICE void store_directly(const Sums& sums, int instance, int first_window) const {
    T* y = static_cast<T*>(out_.y) + instance * out_.instance_stride;
    const T* residual =
        static_cast<const T*>(out_.sources.residual) + instance * out_.instance_stride;
    constexpr int V = adjacent_outs(kBytes, N);
    const int lane = device::keep(lane_);
    Place rows[2 * kTiles];
    JAX_OPS_UNROLL
    for (int i = 0; i < 2 * kTiles; ++i) rows[i] = place_of(first_window + 8 * i + lane / 4);
    JAX_OPS_UNROLL
    for (int first = 0; first < N; first += 4 * V) {
      const Place column = columns()[first + lane % 4 * V];
      Pack<T, V> added[2 * kTiles] = {};
      JAX_OPS_UNROLL
      for (int i = 0; i < 2 * kTiles && kAdds; ++i)
        added[i].load_if(lands(rows[i], column),
                         residual + (unsigned(rows[i].offset) + column.offset));
      JAX_OPS_UNROLL
      for (int i = 0; i < 2 * kTiles; ++i) {
        float values[V];
        JAX_OPS_UNROLL
        for (int v = 0; v < V; ++v) {
          values[v] = sums[i / 2][first / 2 + v / 2 * 4 + i % 2 * 2 + v % 2];
          // Given the sums themselves to store, ptxas keeps them in this order, and moves half of
          // them to and fro around every batch of products.
          if (kAdds || kBytes == 4) values[v] += added[i][v];
        }
        Pack<T, V>::of(values).store_if(lands(rows[i], column),
                                        y + (unsigned(rows[i].offset) + column.offset));
      }
    }
  }

  // A square is 16 windows by 16 columns, and a staged line runs the same way as y's: it is a
  // window with channels last, or else a column. In 16 bits this calls matrices(the lane's row),
  // and otherwise pair(i, its first element, the distance to its second).
  template <bool kLast, typename Matrices, typename Pair>
  JAX_OPS_DEVICE void visit_square(char* chunk, unsigned lane, int tile, int column,
                                   Matrices matrices, Pair pair) const {
    constexpr int kPitch = staged_pitch(kBytes, kLast), kWindow = kLast ? kPitch : kBytes,
                  kColumn = kLast ? kBytes : kPitch;
    char* at = chunk +
               (kBytes == 4 ? lane / 4 * kWindow + lane % 4 * 2 * kColumn
                            : lane % 8 * kPitch + (lane & 8) * kWindow + lane / 16 * 8 * kColumn) +
               tile * 16 * kWindow + column * kColumn;
    if constexpr (kBytes == 2) matrices(at);
    JAX_OPS_UNROLL
    for (int i = 0; i < 4 && kBytes == 4; ++i)
      pair(2 * i, reinterpret_cast<float*>(at + i % 2 * 8 * kWindow + i / 2 * 8 * kColumn),
           kColumn / 4);
  }

  template <bool kLast>
  JAX_OPS_DEVICE void stage_square(const float* square, unsigned lane, int tile, int column) const {
    visit_square<kLast>(
        staged(), lane, tile, column,
        [&](auto* row) { device::stmatrix_rounded<T, !kLast>(row, square); },
        [&](int i, float* to, int distance) {
          if constexpr (kLast) Pack<float, 2>::of(square + i).store_shared(to);
          if constexpr (!kLast) to[0] = square[i], to[distance] = square[i + 1];
        });
  }

  template <bool kLast>
  JAX_OPS_DEVICE void read_squares(SourceValues<Pack<T, 8>>& values, int tile, int column) const {
    const auto read = [&](int offset, auto& words) {
      visit_square<kLast>(
          staged() + offset, device::keep(lane_), tile, column,
          [&](auto* row) {
            if constexpr (sizeof(words) == kVectorBytes) device::ldmatrix<!kLast>(row, words);
          },
          [&](int i, const float* from, int distance) {
            if constexpr (kBytes == 4)
              words[i] = device::as_bits(from[0]), words[i + 1] = device::as_bits(from[distance]);
          });
    };
    if (out_.sources.factors) read(out_.factors_offset, values.factors.words);
    if (out_.sources.residual) read(0, values.residual.words);
  }

  // Starts to stage `count` columns of a source as the sums will be.
  template <int kPiece>
  JAX_OPS_DEVICE void fetch_source(const T* source, char* to, int first, int count) const {
    const bool last = out_.channels_last;
    const Place *along = last ? columns() + first : windows(),
                *across = last ? windows() : columns() + first;
    const int lanes = 1 << out_.lane_bits, each = kPiece / kBytes;
    JAX_OPS_ROLLED
    for (int element = (lane_ & (lanes - 1)) * each; element < (last ? count : kWindows);
         element += lanes * each) {
      const Place mine = along[element];
      JAX_OPS_ROLLED
      for (int line = lane_ >> out_.lane_bits, lines = last ? kWindows : count; line < lines;) {
        Place places[4];
        JAX_OPS_UNROLL
        for (int i = 0; i < 4; ++i)
          places[i] = across[least(line + i * (kWarp >> out_.lane_bits), lines - 1)];
        JAX_OPS_UNROLL
        for (int i = 0; i < 4; ++i, line += kWarp >> out_.lane_bits) {
          device::cp_async_if<kPiece>(line < lines && lands(mine, places[i]),
                                      to + line * out_.pitch + element * kBytes,
                                      source + (unsigned(mine.offset) + places[i].offset), true);
        }
      }
    }
  }

  JAX_OPS_DEVICE void fetch_sources(int instance, int first, int count) const {
    JAX_OPS_ROLLED
    for (int i = !out_.sources.residual; i <= bool(out_.sources.factors); ++i) {
      const T* source = static_cast<const T*>(i ? out_.sources.factors : out_.sources.residual) +
                        instance * out_.instance_stride;
      char* to = staged() + i * out_.factors_offset;
      out_.bytes == 4 ? fetch_source<4>(source, to, first, count)
                      : fetch_source<kVectorBytes>(source, to, first, count);
    }
    device::cp_async_commit(), device::cp_async_wait(0), device::sync_warp();
  }

  template <bool kLast>
  JAX_OPS_DEVICE void stage(const Sums& sums, int first) const {
    const int lane = device::keep(lane_);
    visit_case<0, ceil_div(N, kColumns)>(
        first / kColumns, [&]<int kChunk>(std::integral_constant<int, kChunk>) {
          constexpr int kFirst = kChunk * kColumns,
                        kSquares = least(kColumns, N - kFirst) / 16 * kTiles;
          JAX_OPS_UNROLL
          for (int i = 0; i < kSquares; ++i)
            stage_square<kLast>(sums[i % kTiles] + kFirst / 2 + i / kTiles * 8, lane, i % kTiles,
                                i / kTiles * 16);
        });
  }

  // A square at a time, so that there is one copy of the epilogue's code.
  JAX_OPS_DEVICE void stage_finished(const Sums& sums, int first) const {
    JAX_OPS_ROLLED
    for (int own = 0; own < least(kColumns, N - first) / 16 * kTiles; ++own) {
      float square[8];
      visit_case<0, N / 16 * kTiles>(first / 16 * kTiles + own, [&](auto i) {
        JAX_OPS_UNROLL
        for (int j = 0; j < 8; ++j) square[j] = sums[i.value % kTiles][i.value / kTiles * 8 + j];
      });
      const int tile = own % kTiles, column = own / kTiles * 16;
      SourceValues<Pack<T, 8>> loaded;
      out_.channels_last ? read_squares<true>(loaded, tile, column)
                         : read_squares<false>(loaded, tile, column);
      const auto stage_it = [&](void*, const float* values) {
        out_.channels_last ? stage_square<true>(values, device::keep(lane_), tile, column)
                           : stage_square<false>(values, device::keep(lane_), tile, column);
      };
      finish<8>(out_.epilogue, out_.sources, loaded, square, stage_it, out_.y);
    }
  }

  // Every `step`-th of `lines`, which lie `stride` bytes apart in y.
  template <int kPiece>
  JAX_OPS_DEVICE void store_lines(char* to, int64_t stride, const char* from, int lines,
                                  int step) const {
    constexpr int kBatch = kPiece == kVectorBytes ? 4 : 8;
    const auto batch = [&](auto exists) {
      uint32_t words[kBatch][(kPiece + 3) / 4] = {};
      JAX_OPS_UNROLL
      for (int i = 0; i < kBatch; ++i, from += step * out_.pitch) {
        if (exists(i)) device::read_shared<kPiece>(from, words[i]);
      }
      JAX_OPS_UNROLL
      for (int i = 0; i < kBatch; ++i, to += stride) {
        if (exists(i)) device::write<kPiece>(to, words[i]);
      }
    };
    JAX_OPS_ROLLED
    for (; lines > (kBatch - 1) * step; lines -= kBatch * step) batch([](int) { return true; });
    if (lines > 0) batch([&](int i) { return i * step < lines; });
  }

  template <int kPiece>
  JAX_OPS_DEVICE void drain(char* y, int first_window, int first, int count) const {
    constexpr int kBatch = 4;
    const bool last = out_.channels_last;
    const Place *along = last ? columns() + first : windows(),
                *across = last ? windows() : columns() + first;
    const int elements = last ? count : kWindows,
              lines = last ? least(kWindows, plan_.windows - first_window) : count;
    const int lane = device::keep(lane_), lanes = 1 << out_.lane_bits,
              step = kWarp >> out_.lane_bits;
    // Eight lanes that read two lines of vectors take lines four apart, which are in other banks.
    const int first_line =
        kPiece == kVectorBytes && lanes == 4 ? lane / 8 + (lane & 4) : lane >> out_.lane_bits;
    if (first_line >= lines) return;
    JAX_OPS_ROLLED
    for (int element = (lane & (lanes - 1)) * (kPiece / kBytes); element < elements;
         element += lanes * (kPiece / kBytes)) {
      const Place mine = along[element];
      if (out_.has_even_lines) {
        const Place own = across[first_line], next = across[least(first_line + step, lines - 1)];
        store_lines<kPiece>(y + uint64_t{unsigned(mine.offset) + own.offset} * kBytes,
                            int64_t{next.offset - own.offset} * kBytes,
                            staged() + first_line * out_.pitch + element * kBytes,
                            lands(mine, own) ? lines - first_line : 0, step);
        continue;
      }
      JAX_OPS_ROLLED
      for (int line = first_line; line < lines; line += kBatch * step) {
        uint32_t words[kBatch][(kPiece + 3) / 4];
        Place places[kBatch];
        JAX_OPS_UNROLL
        for (int i = 0; i < kBatch; ++i) {
          const int at = least(line + i * step, lines - 1);
          places[i] = across[at];
          device::read_shared<kPiece>(staged() + at * out_.pitch + element * kBytes, words[i]);
        }
        JAX_OPS_UNROLL
        for (int i = 0; i < kBatch; ++i) {
          device::write_if<kPiece>(line + i * step < lines && lands(mine, places[i]),
                                   y + uint64_t{unsigned(mine.offset) + places[i].offset} * kBytes,
                                   words[i]);
        }
      }
    }
  }

  const Plan& plan_;
  const StorePlan& out_;
  const int lane_;
  char* const memory_;
};

}  // namespace jax_ops::dense::sm90_specialized
