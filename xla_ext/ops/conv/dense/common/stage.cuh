// Fills the stages of a pipeline in shared memory: by boxes where the GPU and the array's alignment
// allow, and otherwise by pieces that all threads copy.
#pragma once

#include "device/boxes.cuh"
#include "device/pack.cuh"
#include "ops/conv/dense/common/plan.h"

namespace jax_ops::dense {

// The lines or elements of a tile that exist in the array.
struct Range {
  int first, count;

  // For a tile that begins at `start` of `length`.
  static JAX_OPS_DEVICE Range of(int64_t start, int64_t length) {
    constexpr int kFar = 1 << 24;
    const int first = clamped(-start, 0, kFar);
    return {first, static_cast<int>(clamped(length - start, first, kFar)) - first};
  }

  JAX_OPS_DEVICE bool has(int i) const { return unsigned(i - first) < unsigned(count); }
};

struct Piece {
  char* to;
  const void* from;
  bool exists;  // or else it is zeros
};

// The block copies each locate(line, piece). A thread goes down the lines, so whatever depends on
// the piece alone is worked out once. Two bytes are too few for an asynchronous copy.
template <int kBytes, typename Locate>
JAX_OPS_DEVICE void copy_pieces(const CopyPlan& plan, Locate locate) {
  constexpr int kBatch = kBytes > 2 ? 1 : device::kBuildsHopper ? 8 : 4;
  const auto [first_line, first_piece] = plan.pieces.divide(device::thread_index_anew());
  if (first_line >= plan.lines_at_once) return;
  JAX_OPS_ROLLED
  for (int index = first_piece; index < plan.pieces.divisor(); index += device::thread_count()) {
    JAX_OPS_ROLLED
    for (int line = first_line; line < plan.lines; line += kBatch * plan.lines_at_once) {
      if constexpr (kBytes >= 4) {
        const Piece piece = locate(line, index);
        device::cp_async<kBytes>(piece.to, piece.from, piece.exists);
      } else {
        uint32_t words[kBatch] = {};
        JAX_OPS_UNROLL
        for (int i = 0, at = line; i < kBatch; ++i, at += plan.lines_at_once) {
          const Piece piece = locate(at, index);
          device::read_if<2>(piece.exists && at < plan.lines, piece.from, words + i);
        }
        JAX_OPS_UNROLL
        for (int i = 0, at = line; i < kBatch; ++i, at += plan.lines_at_once) {
          if (at < plan.lines) device::write_shared<2>(locate(at, index).to, words + i);
        }
      }
    }
  }
}

// Likewise for vectors of 16-bit elements whose lines may begin in the middle of a word. A word is
// read if its upper half exists, and a vector's last element by itself: no read leaves the array.
// A thread has kBatch vectors on their way, in five registers each.
template <int kBatch, typename Locate>
JAX_OPS_DEVICE void copy_shifted(const CopyPlan& plan, Range elements, Locate locate) {
  constexpr int kCount = kVectorBytes / 2;
  // A byte of selectors picks an element from a word and the last element, which zeros follow.
  constexpr uint64_t kOwn = 0x3210321032103210, kZeros = 0x7676767676767676, kLast = 0x54;
  const auto [first_line, first_piece] = plan.pieces.divide(device::thread_index_anew());
  if (first_line >= plan.lines_at_once) return;
  JAX_OPS_ROLLED
  for (int index = first_piece; index < plan.pieces.divisor(); index += device::thread_count()) {
    const int start = elements.first - index * kCount, first = least(most(start, 0), kCount),
              end = least(most(start + elements.count, first), kCount), last = most(end - 1, 0);
    const uint64_t own = (uint64_t{1} << 8 * last) - (uint64_t{1} << 8 * least(first, last));
    const uint64_t selectors =
        kZeros ^ ((kZeros ^ kOwn) & own) ^ (kLast ^ kZeros % 256) << 8 * last;
    const uint32_t existing = (1 << end) - (1 << first);
    const auto odd = [](const Piece& piece) { return int(uintptr_t(piece.from)) & 2; };
    JAX_OPS_ROLLED
    for (int line = first_line; line < plan.lines; line += kBatch * plan.lines_at_once) {
      uint32_t words[kBatch][5] = {};
      JAX_OPS_UNROLL
      for (int i = 0, at = line; i < kBatch; ++i, at += plan.lines_at_once) {
        const Piece piece = locate(at, index);
        const char* from = static_cast<const char*>(piece.from);
        const uint32_t halves = piece.exists && at < plan.lines ? existing << odd(piece) / 2 : 0;
        JAX_OPS_UNROLL
        for (int j = 0; j < 4; ++j)
          device::read_if<4>(halves & 2 << 2 * j, from - odd(piece) + 4 * j, words[i] + j);
        device::read_if<2>(halves, from + 2 * last, words[i] + 4);
      }
      JAX_OPS_UNROLL
      for (int i = 0, at = line; i < kBatch; ++i, at += plan.lines_at_once) {
        if (at >= plan.lines) break;
        const Piece piece = locate(at, index);
        JAX_OPS_UNROLL
        for (int j = 0; j < 4; ++j) {
          const uint32_t pair = device::funnel_right(words[i][j], words[i][j + 1], 8 * odd(piece));
          words[i][j] = device::pick_bytes(pair, words[i][4], uint32_t(selectors >> 16 * j));
        }
        device::write_shared<kVectorBytes>(piece.to, words[i]);
      }
    }
  }
}

// Where a stage's part of a signal begins.
struct Corner {
  int instance, row, group, channel, tap;
  int64_t window;

  JAX_OPS_DEVICE int64_t position(const Windows& w) const {
    return window * w.stride + tap * w.dilation - w.pad;
  }

  // How many elements before that position the lines of x begin.
  template <typename T>
  JAX_OPS_DEVICE int skew(const Windows& w, const InputPlan& plan) const {
    return plan.channels_last ? 0
                              : (uint32_t(window) * uint32_t(w.stride) +
                                 tap * uint32_t(w.dilation) - uint32_t(w.pad)) &
                                    (plan.copy.piece_bytes / sizeof(T) - 1);
  }
};

// Copies a rectangle of a signal that has `channels` in each group, from `at`'s channel and
// `position` on, to place(line, byte).
template <typename T, int kBatch, typename Place>
JAX_OPS_DEVICE void copy_rectangle(const CopyPlan& plan, const Signal& signal, int channels,
                                   const Corner& at, int64_t position, Place place) {
  const bool last = signal.channels_last();
  const Range across{0, channels - at.channel}, along = Range::of(position, signal.length);
  const Range lines = last ? along : across, elements = last ? across : along;
  const uint64_t pitch = (last ? signal.position_stride : signal.channel_stride) * sizeof(T);
  const T* origin = static_cast<const T*>(signal.data) +
                    signal.offset(at.instance, at.row, at.group * channels + at.channel, position);
  const auto at_byte = [&](uint32_t line, uint32_t byte, bool exists) {
    return Piece{place(line, byte), reinterpret_cast<const char*>(origin) + byte + line * pitch,
                 lines.has(line) && exists};
  };
  const auto run = [&]<int kBytes>(std::integral_constant<int, kBytes>) {
    copy_pieces<kBytes>(plan, [&](uint32_t line, uint32_t piece) {
      return at_byte(line, piece * kBytes, elements.has(piece * (kBytes / sizeof(T))));
    });
  };
  if (plan.piece_bytes == kVectorBytes) return run(std::integral_constant<int, kVectorBytes>{});
  if (sizeof(T) == 4 || plan.piece_bytes == 4) return run(std::integral_constant<int, 4>{});
  copy_shifted<kBatch>(plan, elements, [&](uint32_t line, uint32_t piece) {
    return at_byte(line, piece * kVectorBytes, true);
  });
}

// The same as boxes, each `lines` and `vectors` on from the last.
template <typename T>
JAX_OPS_DEVICE void copy_boxes(device::Mbarrier& mbarrier, const device::TensorMap& map,
                               const BoxPlan& plan, const Windows& w, const Signal& signal,
                               const Corner& at, int position, char* to) {
  const bool last = signal.channels_last();
  int vector = (last ? at.channel : position) / kVectorOf<T>, line = last ? position : at.channel;
  const int row = (signal.instance_stride ? at.instance : 0) * int(w.batch) + at.row;
  JAX_OPS_ROLLED
  for (int i = 0; i < plan.count;
       ++i, to += plan.bytes, vector += plan.vectors, line += plan.lines) {
    mbarrier.tma_load(to, map, vector << (!kIsHalf<T> && plan.rounded), line, at.group, row);
  }
}

template <typename T, int kBatch>
JAX_OPS_DEVICE void copy_input(const Windows& w, const InputPlan& plan, const Corner& at,
                               char* to) {
  int64_t position = at.position(w) - at.skew<T>(w, plan);
  JAX_OPS_ROLLED
  for (int i = 0; i < plan.segments; ++i, position += w.dilation, to += plan.segment_bytes) {
    copy_rectangle<T, kBatch>(plan.copy, w.x, w.channels, at, position,
                              [&](int line, int byte) { return to + line * plan.pitch + byte; });
  }
}

template <typename T>
JAX_OPS_DEVICE void copy_input(device::Mbarrier& mbarrier, const device::TensorMap& map,
                               const Windows& w, const InputPlan& plan, const Corner& at,
                               char* to) {
  int position = at.position(w) - at.skew<T>(w, plan);
  JAX_OPS_ROLLED
  for (int i = 0; i < plan.segments; ++i, position += w.dilation, to += plan.segment_bytes) {
    copy_boxes<T>(mbarrier, map, plan.boxes, w, w.x, at, position, to);
  }
}

// Returns x as the warpgroups read it. If the plan turns it, each warp takes 8 channels by 32
// positions at a time.
template <typename T>
JAX_OPS_DEVICE const char* readable_input(const BlockPlan& block, const char* stage) {
  const InputPlan& plan = block.input;
  const char* raw = stage + block.columns_bytes;
  if (!kIsHalf<T> || !plan.transposed) return raw;
  char* transposed = device::shared<char>() + block.transposed_offset;
  const int thread = device::thread_index_anew(), lane = thread % kWarp,
            pitch = plan.transposed_pitch;
  const char* from = raw + lane % 8 * plan.pitch + lane / 8 * kVectorBytes;
  char* to = transposed + lane % 4 * 4;
  JAX_OPS_ROLLED
  for (int i = thread / kWarp; i < plan.turns; i += device::thread_count() / kWarp) {
    const auto [run, octet] = plan.octets.divide(i);
    const auto [segment, within] = plan.runs.divide(run);
    uint32_t words[4];
    device::ldmatrix<true>(
        from + segment * plan.segment_bytes + octet * 8 * plan.pitch + within * 64, words);
    JAX_OPS_UNROLL
    for (int m = 0, position = run * 32 + lane / 4; m < 4; ++m, position += 8) {
      device::write_shared<4>(
          to + octet * kVectorBytes + position * pitch + plan.gaps_before(position), words + m);
    }
  }
  device::sync_block();
  return transposed;
}

// Keeps the fills of `count` stages running ahead of their use.
class Pipeline {
 public:
  JAX_OPS_DEVICE Pipeline(const BlockPlan& plan, int count) : plan_(plan), count_(count) {
    if (!has_boxes() || device::thread_index() != 0) return;
    JAX_OPS_ROLLED
    for (int i = 0; i < plan.depth; ++i) mbarrier()[i].prepare();
  }

  // Waits for the next stage, and starts to fill the one that the block has just left: one thread
  // calls boxes(i, stage, arrivals), and all call pieces(i, stage). The block may overwrite a stage
  // once it has finished reading it.
  template <typename Boxes, typename Pieces>
  JAX_OPS_DEVICE char* next(Boxes boxes, Pieces pieces) {
    JAX_OPS_ROLLED
    do {
      if (started_ >= plan_.depth - 1) {
        if (plan_.has_pieces) device::cp_async_wait(plan_.depth - 2);
        device::sync_block();
      }
      if (has_boxes() && started_ < count_ && device::thread_index() == 0) {
        mbarrier()[buffer_].expect(plan_.boxed_bytes);
        boxes(started_, stage(), mbarrier()[buffer_]);
      }
      if (plan_.has_pieces) {
        if (started_ < count_) pieces(started_, stage());
        device::cp_async_commit();
      }
      if (++buffer_ == plan_.depth) buffer_ = 0, parity_ ^= 1;
    } while (++started_ < plan_.depth);
    if (has_boxes()) mbarrier()[buffer_].await(parity_);
    return stage();
  }

 private:
  JAX_OPS_DEVICE bool has_boxes() const { return device::kBuildsHopper && plan_.boxed_bytes; }

  JAX_OPS_DEVICE char* stage() const {
    return device::shared<char>() + buffer_ * plan_.stage_bytes;
  }

  JAX_OPS_DEVICE device::Mbarrier* mbarrier() const {
    return reinterpret_cast<device::Mbarrier*>(device::shared<char>() + plan_.mbarriers_offset);
  }

  const BlockPlan& plan_;
  int count_, started_ = 0, buffer_ = 0, parity_ = 1;
};

}  // namespace jax_ops::dense
