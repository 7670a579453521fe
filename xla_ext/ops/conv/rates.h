// What each thing that a family's `work` counts costs on an H100, mostly in clock cycles.
// `python -m bench.tuning fit` writes the numbers. To add a rate, give it a guess and fit.
#pragma once

// clang-format off
namespace jax_ops::dense {

namespace multistage {
struct Rates {
  double box_line = 1, copy = 270, piece = 5.4, half_piece = 22, single_piece = 12,
         half_wait = 1100;
  double tile = 11, conflict = 10, by_elements = 7.6, column = 0.24, transpose = 19, x_kib = 8.3,
         step_wait = 41;
  double scale_tf32 = 1.02, scale_16bit = 1.08, alone = 2.2, byte = 0.03125;
  double fprop = 3200, fprop_stage = 180, item = 76, chunk = 190, sum = 6.5, store = 2.4,
         slow_store = 2.3, vector_line = 1.9, scalar_line = 5;
  double weight_copy = 170, weight_piece = 13, packing = 5900, packed_kib = 2.2, split_k = 2300,
         split_sum = 5.2;
  double wgrad = 230, wgrad_stage = 330, dy_kib = 1.1, rounded_kib = 1.1, first_kib = 47,
         drain = 6.4, drain_chunk = 2900, wgrad_store = 5.8, finish = 3300, finish_sum = 0.003;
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
    Producer producer{.vectors{.task = 31, .strip = 2.1, .shared = 11},
                      .words{.task = 29, .strip = 5.3, .shared = 30},
                      .halves{.task = 25, .strip = 2.4, .shared = 33},
                      .channels_first{.task = 11, .strip = 3.4, .shared = 19},
                      .traffic = 0.88, .narrow_traffic = 21, .instruction = 19, .wait = 1100,
                      .first_instruction = 8.7, .first_wait = 490};
    Consumer consumer{.issue = 19, .tile_issue = 15, .producer_issue = 170, .shared = 0.97,
                      .tensor = 1, .stage = 270, .batch = 190, .tile = 23,
                      .column = 0.29, .producer = 110};
    double launch = 4500, start = 280, last_stage = 0.32, byte = 0.075, written = 0.13;
    double rounding = 1.9, tf32_column = 0.11, streamed_shared = 0.0026, streamed_traffic = 0.019,
           starving = 160;
    double item = 46, producer_item = 150, sum = 4.4, chunk = 270, store = 1.3, strided_store = 14,
           staged_store = 3.5, stored_shared = 0.027, stored_traffic = 0.06, short_run = 0.027,
           store_instruction = 2;
    double packing = 3000, packed_byte = 0.001, resident_vector = 0.14, first_weight = 0.0028,
           gather_round = 920, gathered_vector = 1.3, gathered_wait = 0.05;
    double cluster = 1900, cluster_sum = 7.2, cluster_block = 2;
  } fprop;
  struct {
    Producer producer{.vectors{.task = 31, .strip = 3.5, .shared = 19},
                      .words{.task = 29, .strip = 11, .shared = 12},
                      .halves{.task = 67, .strip = 2.8, .shared = 29},
                      .channels_first{.task = 30, .strip = 10, .shared = 20},
                      .traffic = 0.63, .narrow_traffic = 11, .instruction = 13, .wait = 640,
                      .first_instruction = 8, .first_wait = 210};
    Consumer consumer{.issue = 110, .tile_issue = 8.1, .producer_issue = 170, .shared = 0.2,
                      .tensor = 0.57, .stage = 46, .batch = 110, .tile = 15,
                      .column = 0.62, .producer = 720};
    double launch = 4200, wave = 850, first_x = 0.44, first_dy = 0.19, last_stage = 1.5,
           byte = 0.065;
    double step = 25, dy_shared = 30, dbias = 34, starving = 99;
    double sum = 2.7, round = 54, store = 58, scattered_store = 63, finish = 3400,
           finish_sum = 0.003;
    double cluster = 1800, cluster_round = 320, cluster_store = 23;
  } wgrad;
};
}  // namespace sm90_specialized

namespace sm90_resident_16bit {
struct Rates {
  double launch = 9200, wgrad = 7800, weight = 0.16;
  double tile = 400, job = 171, group_job = 172, mask = 25, boxed_pair = 8.2, pair = 3, line = 4;
  double rows = 14.3, column = 0.23, slot = 0.23, scattered_column = 5.6;
  double fetched_line = 54, stored_line = 96, box_line = 1.4, element = 0.00017,
         staged_element = 0.054, shallow = 1.03;
};
}  // namespace sm90_resident_16bit

namespace sm90_resident_tf32 {
struct Rates {
  double launch = 6800, weight = 0.14, element = 0.002, wait = 490, waited_byte = 0.052;
  double stage = 196, byte_last = 0.0035, byte_first = 0.006, step = 17, column = 0.4,
         vector_out = 6, scalar_out = 8;
  double wgrad = 6500, wgrad_weight = 0.37, wgrad_tile = 700, wgrad_unit = 225, wgrad_column = 1.4;
};
}  // namespace sm90_resident_tf32

namespace single_wave {
struct Rates {
  double fprop = 4800, wgrad = 4800, backward = 4800, cost = 0.0025;
};
}  // namespace single_wave

namespace few_channels {
struct Rates {
  // The launch, and the start of each warp of a multiprocessor. Then, for each item: the item, each
  // such warp, each term, and each round of a thread's additions to the thin side.
  struct Kernel {
    double launch, start, item, warp, term, addition;
  };
  Kernel spread{.launch = 2900, .start = 165, .item = 1, .warp = 73, .term = 46, .addition = 0};
  Kernel thin_side{.launch = 3700, .start = 47, .item = 25, .warp = 128, .term = 5, .addition = 60};
  Kernel wgrad{.launch = 7000, .start = 63, .item = 1450, .warp = 6, .term = 1, .addition = 0};
  Kernel backward{.launch = 8300, .start = 73, .item = 56, .warp = 129, .term = 29, .addition = 56};
  double byte = 0.00057143, partial_sum = 0.012;
};
}  // namespace few_channels

namespace one_channel_backward {
struct Rates {
  double launch = 10000, partial_sum = 0.012, stage = 1500, tap = 30, thread = 0.8,
         copying_thread = 1.5, byte = 0.00057;
};
}  // namespace one_channel_backward

}  // namespace jax_ops::dense

namespace jax_ops::depthwise {

// The columns of the rows below.
struct KernelRates {
  struct {
    double launch, finish, block, thread, slot, wide_slot, tap, activation, awkward, latency, byte;
  } fprop, backward;
};

namespace direct {
struct Rates {
  KernelRates causal{{3000, 2500, 20, 0.1, 0.03, 0.01, 0.011, 0.08, 0.005, 100, 0.00053},
                     {4000, 2500, 20, 0.1, 0.048, 0.01, 0.011, 0.08, 0.005, 100, 0.00053}};
  KernelRates near{{3000, 2500, 20, 0.1, 0.04, 0.01, 0.011, 0.08, 0.005, 100, 0.00053},
                   {4000, 2500, 20, 0.1, 0.064, 0.01, 0.011, 0.08, 0.005, 100, 0.00053}};
  KernelRates spaced{{3000, 2500, 20, 0.1, 0.04, 0.01, 0.011, 0.08, 0.005, 100, 0.00053},
                     {4000, 2500, 20, 0.1, 0.064, 0.01, 0.011, 0.08, 0.005, 100, 0.00053}};
};
}  // namespace direct

namespace short_rows {
struct Rates {
  KernelRates rows{{3000, 2500, 20, 0.1, 0.06, 0.01, 0.011, 0.08, 0.005, 100, 0.00053},
                   {4000, 2500, 20, 0.1, 0.096, 0.01, 0.011, 0.08, 0.005, 100, 0.00053}};
};
}  // namespace short_rows

namespace register_window {
struct Rates {
  KernelRates last{{3000, 2500, 20, 0.1, 0.05, 0.01, 0.011, 0.08, 0.03, 100, 0.00053},
                   {4000, 2500, 20, 0.1, 0.08, 0.01, 0.011, 0.08, 0.03, 100, 0.00053}};
  KernelRates first{{3000, 2500, 20, 0.1, 0.1, 0.01, 0.011, 0.08, 0.03, 100, 0.00053},
                    {4000, 2500, 20, 0.1, 0.16, 0.01, 0.011, 0.08, 0.03, 100, 0.00053}};
  KernelRates mirrored{{3000, 2500, 20, 0.1, 0.04, 0.01, 0.011, 0.08, 0.03, 100, 0.00053},
                       {4000, 2500, 20, 0.1, 0.064, 0.01, 0.011, 0.08, 0.03, 100, 0.00053}};
};
}  // namespace register_window

namespace warp_shuffle {
struct Rates {
  KernelRates regular{{3000, 2500, 20, 0.1, 0.06, 0.01, 0.011, 0.08, 0.004, 100, 0.00053},
                      {4000, 2500, 20, 0.1, 0.096, 0.01, 0.011, 0.08, 0.004, 100, 0.00053}};
  KernelRates irregular{{3000, 2500, 20, 0.1, 0.09, 0.01, 0.011, 0.08, 0.004, 100, 0.00053},
                        {4000, 2500, 20, 0.1, 0.144, 0.01, 0.011, 0.08, 0.004, 100, 0.00053}};
};
}  // namespace warp_shuffle

namespace tiled {
struct Rates {
  KernelRates last{{3000, 2500, 20, 0.1, 0.14, 0.01, 0.011, 0.08, 0.02, 100, 0.00053},
                   {4000, 2500, 20, 0.1, 0.224, 0.01, 0.011, 0.08, 0.02, 100, 0.00053}};
  KernelRates first{{3000, 2500, 20, 0.1, 0.14, 0.01, 0.011, 0.08, 0.02, 100, 0.00053},
                    {4000, 2500, 20, 0.1, 0.224, 0.01, 0.011, 0.08, 0.02, 100, 0.00053}};
};
}  // namespace tiled

namespace sm90_banded {
struct Rates {
  KernelRates bands{{3000, 2500, 20, 0.1, 0.18, 0.01, 0.024, 0.08, 0.018, 100, 0.00053},
                    {4000, 2500, 20, 0.1, 0.288, 0.01, 0.024, 0.08, 0.018, 100, 0.00053}};
};
}  // namespace sm90_banded

}  // namespace jax_ops::depthwise
