// A thread's share of the block's sums: how it reads its rows, multiplies, and hands the sums on.
#pragma once

#include "ops/conv/dense/common/stage.cuh"

namespace jax_ops::dense {

template <int kBytes>
JAX_OPS_DEVICE uint32_t shared_word(const char* from) {
  uint32_t word;
  device::read_shared<kBytes>(from, &word);
  return word;
}

// The lane's words of two rows, element by element. Its first elements lie at `offsets`,
// and the reduction index advances by `pitch`.
template <typename T>
JAX_OPS_DEVICE void read_elements(const char* origin, const int (&offsets)[2], int pitch,
                                  uint32_t (&words)[4]) {
  JAX_OPS_UNROLL
  for (int i = 0; i < 4; ++i) {
    const char* from = origin + i / 2 * kVectorOf<T> * pitch + offsets[i % 2];
    words[i] = shared_word<sizeof(T)>(from);
    if constexpr (kIsHalf<T>)
      words[i] = device::pick_bytes(words[i], shared_word<2>(from + pitch), 0x5410);
  }
}

template <typename T, int N, int kTiles>
struct Member {
  static constexpr int kPerWord = 4 / sizeof(T), kStep = kStepBytes / sizeof(T);
  // How many vectors its registers can hold beside the sums.
  static constexpr int kSpareVectors = !device::kBuildsHopper ? (N * kTiles > 64 ? 1 : 4)
                                       : N * kTiles == 64     ? 2
                                                              : 4;
  using Rows = uint32_t[kTiles][4];

  const BlockPlan& plan;
  int lane, slice, first_row;
  int offsets[kTiles][2];  // in x, of the lane's two rows or its one row of matrices
  float sums[kTiles][N / 2];

  JAX_OPS_DEVICE explicit Member(const BlockPlan& plan)
      : plan(plan), lane(device::thread_index() % kWarp) {
    const int warp = device::from_lane(device::thread_index() / kWarp, 0), warpgroup = warp / 4;
    slice = warpgroup & ((1 << plan.slice_bits) - 1);
    first_row = (warpgroup >> plan.slice_bits) * kTiles * kTileRows + warp % 4 * 16;
  }

  // Row `index`, below 16, of the warp's part of a tile.
  JAX_OPS_DEVICE int row(int tile, int index) const { return first_row + tile * kTileRows + index; }

  template <typename Offset>
  JAX_OPS_DEVICE void set_offsets(Offset offset) {
    JAX_OPS_UNROLL
    for (int i = 0; i < 2 * kTiles; ++i) offsets[i / 2][i % 2] = device::keep(offset(i / 2, i % 2));
  }

  JAX_OPS_DEVICE void clear() {
    JAX_OPS_UNROLL
    for (int i = 0; i < kTiles * N / 2; ++i) sums[i / (N / 2)][i % (N / 2)] = 0;
  }

  // Zeroes all but a step's first `count` reduction indices.
  JAX_OPS_DEVICE void keep_first(int count, Rows& rows) const {
    JAX_OPS_UNROLL
    for (int i = 0; i < 4 * kTiles; ++i) {
      const int left = count - lane % 4 * kPerWord - i / 2 % 2 * kVectorOf<T>;
      rows[i / 4][i % 4] &= left >= kPerWord ? ~0u : left > 0 ? 0xffffu : 0;
    }
  }

  // The warpgroup's own of a stage's `steps`.
  JAX_OPS_DEVICE Range share(int steps) const {
    const int first = slice * steps >> plan.slice_bits;
    return {first, ((slice + 1) * steps >> plan.slice_bits) - first};
  }

  // Calls read(step, rows) for each of `steps` in order, and multiplies a few at a time.
  // Those from `whole` on, and perhaps some before, also go through trim(step, rows).
  template <bool kTransposed, typename Read, typename Trim>
  JAX_OPS_DEVICE void multiply(Range steps, const char* columns, int lines, Read read, Trim trim,
                               int whole) {
    int step = steps.first;
    const auto run = [&]<int kSteps>(std::integral_constant<int, kSteps>, int end) {
      JAX_OPS_ROLLED
      for (; step + kSteps <= end; step += kSteps) {
        Rows rows[kSteps];
        JAX_OPS_UNROLL
        for (int i = 0; i < kSteps; ++i) read(step + i, rows[i]);
        if constexpr (kSteps == 1) trim(step, rows[0]);
        JAX_OPS_UNROLL
        for (int i = 0; i < kSteps * kTiles * 4 && !kIsHalf<T>; ++i) {
          uint32_t& word = rows[i / 4 / kTiles][i / 4 % kTiles][i % 4];
          word = device::round_tf32(word);
        }
        device::multiply<T, N, kTransposed>(sums, rows, columns, lines, step);
      }
    };
    // Only wgmma has a wait to spread over several steps.
    if constexpr (device::kBuildsHopper)
      run(std::integral_constant<int, (kTiles == 1 || N <= 8 ? 4 : 2)>{},
          least(steps.first + steps.count, whole));
    run(std::integral_constant<int, 1>{}, steps.first + steps.count);
  }

  // For `splits` adjacent blocks that share a sum. Each leaves its own in `memory`, and the last to
  // do so, for which this is true, adds them up in the order of the splits.
  JAX_OPS_DEVICE bool reduce_splits(int* counter, float* memory, int split, int splits) {
    constexpr int kSums = kTiles * N / 2, kBatch = kSums <= 16 ? 32 / kSums : 1;
    const auto four = [&](int i) { return sums[i / (N / 2)] + i % (N / 2); };
    const int threads = device::thread_count(), block = threads * kSums;
    memory += device::block_index() * block + 4 * device::thread_index();
    JAX_OPS_UNROLL
    for (int i = 0; i < kSums; i += 4) Pack<float, 4>::of(four(i)).store(memory + i * threads);
    if (!device::arrives_last(counter, splits)) return false;
    clear();
    memory -= split * block;
    JAX_OPS_ROLLED
    for (int first = 0; first < splits; first += kBatch, memory += kBatch * block) {
      JAX_OPS_UNROLL
      for (int i = 0; i < kBatch * kSums; i += 4) {
        Pack<float, 4> more{};
        if (first + i / kSums < splits) device::read_fresh(memory + i * threads, more.words);
        JAX_OPS_UNROLL
        for (int v = 0; v < 4; ++v) four(i % kSums)[v] += more[v];
      }
    }
    return true;
  }

  // Passes the sums through `staged` a chunk of columns at a time.
  // The lane's row of a tile goes to place(tile, 0 or 1); take(first column) empties the chunk.
  template <typename Place, typename Take>
  JAX_OPS_DEVICE void drain(float* staged, int columns, Place place, Take take) {
    JAX_OPS_ROLLED
    for (int first = 0; first < columns; first += 1 << plan.chunk_bits) {
      device::sync_block();
      float* origin = staged + device::keep(slice * plan.slice_pitch +
                                            (lane % 4 * 2 - first) * plan.column_pitch);
      const auto each = [&](auto put) {
        JAX_OPS_UNROLL
        for (int j = 0; j < N / 8; ++j) {
          if (unsigned(8 * j - first) >> plan.chunk_bits) continue;
          JAX_OPS_UNROLL
          for (int i = 0; i < 2 * kTiles; ++i)
            put(8 * j, place(i / 2, i % 2), sums[i / 2] + 4 * j + i % 2 * 2);
        }
      };
      if (plan.column_pitch == 1) {
        each([&](int column, int row, const float* pair) {
          Pack<float, 2>::of(pair).store_shared(origin + row * plan.row_pitch + column);
        });
      } else {
        each([&](int column, int row, const float* pair) {
          origin[column * plan.column_pitch + row] = pair[0];
          origin[(column + 1) * plan.column_pitch + row] = pair[1];
        });
      }
      device::sync_block();
      take(first);
    }
  }
};

// V adjacent sums of a drained chunk, added over the slices.
template <int V>
JAX_OPS_DEVICE void read_sums(const BlockPlan& plan, const float* from, float (&values)[V]) {
  const auto first = Pack<float, V>::load_shared(from);
  JAX_OPS_UNROLL
  for (int v = 0; v < V; ++v) values[v] = first[v];
  JAX_OPS_ROLLED
  for (int slice = 1; slice < 1 << plan.slice_bits; ++slice) {
    const auto more = Pack<float, V>::load_shared(from + slice * plan.slice_pitch);
    JAX_OPS_UNROLL
    for (int v = 0; v < V; ++v) values[v] += more[v];
  }
}

}  // namespace jax_ops::dense
