// What each thing that a family's `work` counts costs on an H100, mostly in clock cycles.
// `python -m bench.tuning fit` writes the numbers. To add a rate, give it a guess and fit.
#pragma once

#include "ops/conv/dense/problem.h"

// clang-format off
namespace jax_ops::dense {

// What an activation adds to a unit of a family's work, and what it adds to store its input too.
struct EpilogueRates {
  double activated, saved;

  double of(const Fprop& p) const {
    return activated * !p.epilogue.is_bare() + saved * bool(p.preactivation);
  }
};

namespace multistage {
struct Rates {
  double box_line = 0.104, copy = 364, piece = 8.42, half_piece = 42.5, single_piece = 11.9,
         half_wait = 229;
  double tile = 22.9, conflict = 11.9, by_elements = 2.49, column = 0.41, transpose = 21.8, x_kib = 7.22,
         step_wait = 6.42, element_conflict = 11.4;
  double scale_tf32 = 0.581, scale_16bit = 0.6, alone = 2.49, byte = 0.0924, scattered = 1.61,
         ragged_end = 245;
  double fprop = 8670, fprop_stage = 351, item = 53.5, chunk = 458, sum = 4.17, store = 8.77,
         slow_store = 4.46, vector_line = 0.00145, scalar_line = 0.929;
  double source_wait = 936, source = 41.9;
  EpilogueRates epilogue{.activated = 2.99, .saved = 3.62};
  double weight_copy = 374, weight_piece = 24.6, packing = 8720, packed_kib = 6.42, split_k = 1740,
         split_sum = 7.81;
  double wgrad = 8170, wgrad_stage = 535, dy_kib = 0.00272, rounded_kib = 22.9,
         first_kib = 95.7, drain = 1.44, drain_chunk = 3690, wgrad_store = 10.1, finish = 2300,
         finish_sum = 0.00319;
};
}  // namespace multistage

namespace sm90_specialized {
struct Rates {
  struct Producer {
    struct {
      double task, strip, shared;
    } vectors, words, halves, channels_first, runs;
    double traffic, narrow_traffic, gap, instruction, wait, first_instruction, first_wait;
  };
  struct Consumer {
    double issue, tile_issue, producer_issue, shared, tensor, stage, batch, tile, column, producer;
  };
  Producer producer{.vectors{.task = 25.4, .strip = 1.87, .shared = 11.5},
                    .words{.task = 12, .strip = 6.32, .shared = 24.9},
                    .halves{.task = 40.8, .strip = 9.06, .shared = 0.483},
                    .channels_first{.task = 37.6, .strip = 3.21, .shared = 12},
                    .runs{.task = 44, .strip = 0.768, .shared = 11},
                    .traffic = 0.583, .narrow_traffic = 0.443, .gap = 0.826, .instruction = 19.4, .wait = 102,
                    .first_instruction = 10.7, .first_wait = 147};
  Consumer consumer{.issue = 173, .tile_issue = 10.8, .producer_issue = 41.9, .shared = 0.966,
                    .tensor = 0.983, .stage = 218, .batch = 203, .tile = 22.7,
                    .column = 0.241, .producer = 122};
  double launch = 4890, start = 161, last_stage = 0.41, byte = 0.0647, written = 0.574, scattered = 1.09;
  double rounding = 0.721, tf32_column = 0.000697, streamed_shared = 0.00158, streamed_traffic = 0.0179,
         starving = 81.9;
  double item = 41, producer_item = 204, sum = 2.3, chunk = 173, store = 0.0417, strided_store = 5.97,
         staged_store = 5.78, stored_shared = 0.0462, stored_traffic = 0.000521, short_run = 0.0343,
         store_instruction = 3.4, source_chunk = 402, source_square = 138, source_line = 1.43,
         source_byte = 0.148;
  EpilogueRates epilogue{.activated = 9.15, .saved = 10.3};
  double packing = 2220, packed_byte = 0.00138, resident_vector = 0.0358, first_weight = 3.06e-05,
         gather_round = 671, gathered_vector = 0.84, gathered_wait = 0.137;
  double cluster = 1790, cluster_sum = 5.25, cluster_block = 2.58;
  struct Wgrad {
    struct {
      double shared, conflict, traffic, line;
    } first, last;
    double launch, start, stage, tensor, turn, byte, store, finish, finish_sum;
  };
  Wgrad wgrad{.first{.shared = 0.896, .conflict = 0.34, .traffic = 0.0351, .line = 0.711},
              .last{.shared = 0.918, .conflict = 0.641, .traffic = 0.00729, .line = 0.687},
              .launch = 1480, .start = 3790, .stage = 42.5, .tensor = 0.883, .turn = 187, .byte = 0.0659,
              .store = 0.101, .finish = 4760, .finish_sum = 0.00235};
};
}  // namespace sm90_specialized

namespace sm90_resident_16bit {
struct Rates {
  double launch = 8290, wgrad = 10300, weight = 0.143;
  double tile = 260, job = 292, group_job = 63.5, mask = 2.64, boxed_pair = 8.74, pair = 1.85, line = 5.62;
  double source_launch = 1330, source_column = 2.82, source_element = 0.000786, source_conflict = 6.5,
         prologue_exponential = 2.48, pullback_slot = 0.113, pullback_exponential = 0.374;
  EpilogueRates epilogue{.activated = 22.6, .saved = 6.77};
  double rows = 22.1, column = 0.139, slot = 0.0356, scattered_column = 6.12;
  double fetched_line = 24, stored_line = 26.4, box_line = 1.64, element = 0.000319,
         staged_element = 0.059, shallow = 0.982;
};
}  // namespace sm90_resident_16bit

namespace sm90_resident_tf32 {
struct Rates {
  double launch = 7380, weight = 0.13, element = 0.00186, wait = 1500, waited_byte = 0.0339;
  double stage = 132, byte_last = 0.0195, byte_first = 0.0146, step = 10.7, column = 0.52,
         vector_out = 4.47, scalar_out = 9.15, prologue_byte = 0.0293, source_out = 6.29, source_element = 0.00198;
  double pullback_byte = 0.1, prologue_exponential = 0.0857;
  EpilogueRates epilogue{.activated = 1.49, .saved = 0.97};
  double wgrad = 7590, wgrad_weight = 0.313, wgrad_tile = 527, wgrad_unit = 327, wgrad_column = 0.649;
};
}  // namespace sm90_resident_tf32

namespace single_wave {
struct Rates {
  double fprop = 4720, wgrad = 5460, backward = 5240, cost = 0.000889, column = 26.2, term = 5.25, rounded = 0.14;
  EpilogueRates epilogue{.activated = 12.5, .saved = 3.77};
};
}  // namespace single_wave

namespace few_channels {
struct Rates {
  // The launch, and the start of each warp of a multiprocessor. Then, for each item: the item, each
  // such warp, each term, and each round of a thread's additions to the thin side.
  struct Kernel {
    double launch, start, item, warp, term, addition;
  };
  Kernel spread{.launch = 4000, .start = 27.8, .item = 1, .warp = 75.1, .term = 18, .addition = 0};
  Kernel thin_side{.launch = 3310, .start = 31.7, .item = 26.7, .warp = 141, .term = 4.53, .addition = 76.2};
  Kernel wgrad{.launch = 6990, .start = 130, .item = 1460, .warp = 5.83, .term = 1.13, .addition = 0};
  Kernel backward{.launch = 7920, .start = 99.1, .item = 56.4, .warp = 136, .term = 33.8, .addition = 65.7};
  double byte = 0.000512, partial_sum = 0.0139;
  EpilogueRates epilogue{.activated = 99.2, .saved = 303};
};
}  // namespace few_channels

namespace one_channel_backward {
struct Rates {
  double launch = 8230, partial_sum = 0.0164, stage = 3270, tap = 23.1, thread = 1.98,
         copying_thread = 3.84, byte = 0.000383;
};
}  // namespace one_channel_backward

}  // namespace jax_ops::dense

namespace jax_ops::depthwise {

// The columns of the rows below.
struct KernelRates {
  struct {
    double launch, finish, block, slot, f32, ragged, row, dx, tap, epilogue, awkward, latency, byte;
  } fprop, backward;
};

namespace direct {
struct Rates {
  KernelRates causal{
    {2290, 0, 45.6, 0.0127, 0.135, 0.04, 1.39, 0, 0.0348, 0.00841, 0.00729, 550, 0.000437},
    {5960, 3770, 5.01, 0.173, 0.215, 0.04, 1.1, 0.00994, 0.000591, 0.134, 0.0668, 191, 0.000446}};
  KernelRates spaced{
    {4240, 0, 24.1, 0.0341, 0.00897, 0.04, 1.01, 0, 0.0107, 0.0465, 0.00323, 117, 0.000506},
    {3570, 3820, 191, 0.172, 0.013, 0.04, 0.963, 0.00196, 0.00184, 0.08, 0.0106, 243, 0.000501}};
};
}  // namespace direct

namespace short_rows {
struct Rates {
  KernelRates rows{
    {5520, 0, 24, 0.0743, 0.00914, 0.0217, 0.449, 0, 0.0281, 0.0887, 0.00623, 214, 0.000445},
    {6650, 9050, 21.5, 0.275, 0.0107, 0.0154, 0.848, 0.00285, 0.0138, 0.08, 0.00597, 199, 0.000161}};
};
}  // namespace short_rows

namespace register_window {
struct Rates {
  KernelRates last{
    {3620, 0, 36.2, 0.0753, 0.0399, 0.0557, 0.203, 0, 0.00676, 0.0407, 0.0555, 16.9, 0.000495},
    {6380, 3560, 359, 0.0569, 0.156, 0.0225, 1.32, 0.0162, 0.0138, 0.125, 0.127, 10.2, 0.000526}};
  KernelRates first{
    {3270, 0, 50, 0.195, 0.00272, 0.0423, 0.344, 0, 0.00589, 0.0344, 0.0322, 51.2, 0.000458},
    {4860, 2050, 913, 0.182, 0.0522, 0.0475, 0.912, 0.0771, 0.0143, 0.0319, 0.0301, 31.8, 0.000431}};
  KernelRates mirrored{
    {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0},  // it has no fprop
    {4960, 3060, 14.2, 0.118, 0.0883, 0.0586, 0.681, 0.028, 0.00772, 0.08, 0.0372, 8.14, 0.000501}};
};
}  // namespace register_window

namespace warp_shuffle {
struct Rates {
  KernelRates regular{
    {3290, 0, 77.3, 0.0814, 0.00128, 0.04, 0.532, 0, 0.0101, 0.0352, 0.00318, 48, 0.000482},
    {3980, 3190, 107, 0.0674, 0.0196, 0.04, 0.703, 0.0366, 0.00788, 0.132, 0.0104, 4.23, 0.000513}};
  KernelRates irregular{
    {4010, 0, 61.8, 0.137, 0.00658, 0.0116, 2.91, 0, 0.00532, 0.0584, 0.00621, 89.4, 0.000461},
    {5000, 3440, 107, 0.00996, 0.247, 0.0109, 2.62, 0.0569, 0.0114, 0.281, 0.0238, 14.9, 0.000483}};
};
}  // namespace warp_shuffle

namespace tiled {
struct Rates {
  KernelRates last{
    {3970, 0, 42.2, 0.0895, 0.00391, 0.336, 1.4, 0, 0.00879, 0.0435, 0.0457, 309, 0.000484},
    {4720, 5180, 223, 0.00374, 0.0659, 0.459, 20.1, 0.125, 0.0136, 0.08, 0.0694, 14.6, 0.000519}};
  KernelRates first{
    {4440, 0, 24.7, 0.035, 0.0362, 0.0434, 3.67, 0, 0.01, 0.0675, 0.0947, 188, 0.000476},
    {4490, 5450, 448, 0.00109, 0.0484, 0.0572, 3.2, 0.0927, 0.00972, 0.08, 0.0696, 275, 0.000473}};
};
}  // namespace tiled

namespace sm90_banded {
struct Rates {
  KernelRates last{
    {5750, 0, 39.1, 0.126, 0.01, 0.04, 0.0239, 0, 0.0304, 0.0837, 0.018, 12.7, 0.000492},
    {5490, 3960, 15.5, 0.116, 0.01, 0.04, 0.0506, 0.0404, 0.0374, 0.08, 0.018, 6.06, 0.000496}};
  KernelRates first{
    {6150, 0, 44.2, 0.0679, 0.01, 0.04, 1.84, 0, 0.0346, 0.108, 0.018, 3.65, 0.000484},
    {5360, 4310, 19.4, 0.152, 0.01, 0.04, 0.381, 0.0393, 0.0353, 0.08, 0.018, 5.01, 0.000418}};
  struct {
    double launch, latency, block, element, term, filter_term, scattered, group;
  } any_width{.launch = 6310, .latency = 4.83, .block = 328, .element = 0.0966, .term = 0.214, .filter_term = 0.0852,
              .scattered = 0.456, .group = 112};
};
}  // namespace sm90_banded

namespace step {
struct Rates {
  double launch = 3480, element = 0.00195;
};
}  // namespace step

}  // namespace jax_ops::depthwise
