// What each thing that a family's `work` counts costs on an H100, mostly in clock cycles.
// `python -m bench.tuning fit` writes the numbers. To add a rate, give it a guess and fit.
#pragma once

// clang-format off
namespace jax_ops::dense {

namespace multistage {
struct Rates {
  double box_line = 0.474, copy = 261, piece = 5.65, half_piece = 30.8, single_piece = 10.1,
         half_wait = 80.7;
  double tile = 18.6, conflict = 7.42, by_elements = 5.25, column = 0.282, transpose = 16.6, x_kib = 2.67,
         step_wait = 28.2;
  double scale_tf32 = 0.755, scale_16bit = 0.776, alone = 2.53, byte = 0.0731;
  double fprop = 6760, fprop_stage = 285, item = 123, chunk = 191, sum = 3.06, store = 8.13,
         slow_store = 4.98, vector_line = 0.0136, scalar_line = 0.463;
  double weight_copy = 310, weight_piece = 17.2, packing = 6780, packed_kib = 4.07, split_k = 1980,
         split_sum = 4.89;
  double wgrad = 7300, wgrad_stage = 424, dy_kib = 0.0318, rounded_kib = 12.1, first_kib = 53.9,
         drain = 6.82, drain_chunk = 2290, wgrad_store = 2.64, finish = 1460, finish_sum = 0.0038;
};
}  // namespace multistage

namespace sm90_specialized {
struct Rates {
  struct Producer {
    struct {
      double task, strip, shared;
    } vectors, words, halves, channels_first;
    double traffic, narrow_traffic, instruction, wait, first_instruction, first_wait;
  };
  struct Consumer {
    double issue, tile_issue, producer_issue, shared, tensor, stage, batch, tile, column, producer;
  };
  struct {
    Producer producer{.vectors{.task = 31.2, .strip = 1.93, .shared = 13.1},
                      .words{.task = 19.8, .strip = 3.6, .shared = 30.5},
                      .halves{.task = 51.5, .strip = 0.678, .shared = 37.1},
                      .channels_first{.task = 37.6, .strip = 6.13, .shared = 14.5},
                      .traffic = 0.164, .narrow_traffic = 44.2, .instruction = 12.8, .wait = 563,
                      .first_instruction = 7.84, .first_wait = 41.2};
    Consumer consumer{.issue = 57.7, .tile_issue = 13.4, .producer_issue = 23.5, .shared = 0.873,
                      .tensor = 1.13, .stage = 270, .batch = 225, .tile = 12.2,
                      .column = 0.361, .producer = 33.2};
    double launch = 4970, start = 184, last_stage = 0.379, byte = 0.0684, written = 0.319;
    double rounding = 0.096, tf32_column = 0.18, streamed_shared = 0.00285, streamed_traffic = 0.000161,
           starving = 91.3;
    double item = 89.8, producer_item = 208, sum = 1.6, chunk = 157, store = 0.127, strided_store = 3.71,
           staged_store = 7.84, stored_shared = 0.033, stored_traffic = 0.0723, short_run = 0.00315,
           store_instruction = 3.85;
    double packing = 2140, packed_byte = 0.00123, resident_vector = 0.0306, first_weight = 0.000172,
           gather_round = 553, gathered_vector = 0.825, gathered_wait = 0.00575;
    double cluster = 1640, cluster_sum = 10.2, cluster_block = 2.9;
  } fprop;
  struct {
    Producer producer{.vectors{.task = 20.7, .strip = 1.13, .shared = 23.9},
                      .words{.task = 18.1, .strip = 7.32, .shared = 22.1},
                      .halves{.task = 56.7, .strip = 3.38, .shared = 36},
                      .channels_first{.task = 33.3, .strip = 8.7, .shared = 14.3},
                      .traffic = 0.311, .narrow_traffic = 5.45, .instruction = 19.9, .wait = 221,
                      .first_instruction = 6.63, .first_wait = 60.7};
    Consumer consumer{.issue = 108, .tile_issue = 5.48, .producer_issue = 177, .shared = 0.0291,
                      .tensor = 1.67, .stage = 16.7, .batch = 51.4, .tile = 2.48,
                      .column = 0.434, .producer = 426};
    double launch = 3530, wave = 2520, first_x = 0.631, first_dy = 0.038, last_stage = 2.79,
           byte = 0.0712;
    double step = 30.4, dy_shared = 18, dbias = 58.7, starving = 41.5;
    double sum = 0.268, round = 5.73, store = 47.2, scattered_store = 23.8, finish = 2750,
           finish_sum = 0.00165;
    double cluster = 1390, cluster_round = 232, cluster_store = 13.4;
  } wgrad;
};
}  // namespace sm90_specialized

namespace sm90_resident_16bit {
struct Rates {
  double launch = 8290, wgrad = 10300, weight = 0.143;
  double tile = 260, job = 292, group_job = 63.5, mask = 2.64, boxed_pair = 8.74, pair = 1.85, line = 5.62;
  double rows = 22.1, column = 0.139, slot = 0.0356, scattered_column = 6.12;
  double fetched_line = 24, stored_line = 26.4, box_line = 1.64, element = 0.000319,
         staged_element = 0.059, shallow = 0.982;
};
}  // namespace sm90_resident_16bit

namespace sm90_resident_tf32 {
struct Rates {
  double launch = 7380, weight = 0.13, element = 0.00186, wait = 1500, waited_byte = 0.0339;
  double stage = 132, byte_last = 0.0195, byte_first = 0.0146, step = 10.7, column = 0.52,
         vector_out = 4.47, scalar_out = 9.15;
  double wgrad = 7590, wgrad_weight = 0.313, wgrad_tile = 527, wgrad_unit = 327, wgrad_column = 0.649;
};
}  // namespace sm90_resident_tf32

namespace single_wave {
struct Rates {
  double fprop = 4720, wgrad = 5460, backward = 5240, cost = 0.000889, column = 26.2, term = 5.25, rounded = 0.14;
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
  KernelRates near{
    {3650, 0, 57.6, 0.0851, 0.01, 0.04, 2.42, 0, 0.0122, 0.0532, 0.0198, 22, 0.000452},
    {3640, 3350, 104, 0.219, 0.01, 0.04, 2.76, 0.00035, 0.00626, 0.08, 0.0688, 7.58, 0.000419}};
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
    {3310, 0, 74.5, 0.102, 0.00189, 0.04, 0.416, 0, 0.00818, 0.0424, 0.00295, 47.5, 0.000458},
    {3310, 3070, 153, 0.0492, 0.00214, 0.04, 0.779, 0.0466, 0.0063, 0.0971, 0.00915, 273, 0.000474}};
  KernelRates irregular{
    {4270, 0, 102, 0.0877, 0.00815, 0.0111, 3.41, 0, 0.00484, 0.087, 0.00765, 46, 0.000474},
    {4680, 2650, 619, 0.0062, 0.0302, 0.0137, 2.82, 0.0131, 0.0101, 0.25, 0.0194, 171, 0.000553}};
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
    {5440, 0, 28.6, 0.134, 0.01, 0.04, 0.0283, 0, 0.0281, 0.0948, 0.018, 24.8, 0.000455},
    {5370, 4120, 16.6, 0.116, 0.01, 0.04, 0.0643, 0.0639, 0.035, 0.08, 0.018, 7.21, 0.000467}};
  KernelRates first{
    {6490, 0, 26, 0.084, 0.01, 0.04, 0.895, 0, 0.0314, 0.114, 0.018, 14.4, 0.000449},
    {5370, 3930, 18.6, 0.148, 0.01, 0.04, 0.309, 0.041, 0.0367, 0.08, 0.018, 7.51, 0.000404}};
};
}  // namespace sm90_banded

}  // namespace jax_ops::depthwise
