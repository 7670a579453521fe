// Hopper's kernel for a TF32 layer with stride 1 whose weights, or those of some of its outs, stay
// in shared memory. Teams take tiles in turn, so one multiplies while the others store. In the
// backward pass one team makes dx, and two sum the parameters' gradients from the same stages.
#pragma once

#include "ops/dense/plan.h"

namespace jax_ops::dense {

inline constexpr int kRelayTeams = 3, kRelayCorrelationTeams = 2, kRelayDepth = 12;
inline constexpr int kRelayColumns[] = {32, 64, 128};
// A vector has a quad of terms, and a team multiplies a batch of them at once.
inline constexpr int kQuad = 4, kRelayStep = 2 * kQuad, kRelayBatch = 4 * kRelayStep;
inline constexpr int kRelayResultPitch = kTileRows + kQuad;
// A team of the correlation has this many sums in each row.
inline constexpr int kRelayRowSums = 192;
inline constexpr int kRelayUnits = kRelayCorrelationTeams * kRelayRowSums / kRelayColumns[0];
inline constexpr int kRelaySums = kRelayCorrelationTeams * kTileRows * kRelayRowSums;

// A tile is kTileRows windows. A chunk is `height` channels, a unit is one tap of a chunk, and a
// stage is a box of x with one unit or with all of a chunk's. A block has `columns` outs of one
// set, and takes every `parts`-th of the `items`, which are tiles.
//
// With a correlation, `product` goes from dy to dx, and a unit's rows times the layer's `input` at
// the tile's own positions are also the gradient of that unit's weights.
struct RelayPlan {
  device::Grid grid;
  Product product;
  bool correlates;
  int columns, teams, items, parts;
  SmallDivider column_tiles, sets, groups, window_tiles, taps;
  int height, chunks, stage_taps, stages;  // of a tile
  int pitch, lines, stage_bytes;           // the pitch counts elements
  SmallDivider depth;
  // In its stage, a tap's first window is element (first_offset + tap * tap_offset) & offset_mask.
  int first_offset, tap_offset, offset_mask;
  bool whole_vectors;  // in the result's lines
  // Each unit's weights are strips, with a quad of terms for each column and one to spare.
  int unit_bytes, weights_offset, biases_offset, results_offset, stages_offset, arrivals_offset;
  // The input as it arrives, and as strips. In the end the sums take the place of all else, with a
  // line for each channel of dy, and then dbias.
  Signal input;
  int input_offset, strips_offset, sums_pitch;
  struct Unit {
    int stage, tap, offset;
  } units[kRelayUnits + kRelayCorrelationTeams];  // those past the last are in stage `stages`
  int bias_tap;                                   // the one that meets every position of dy
  reduce::SumPair sums;
  float cycles;  // an estimate
};

// Each is empty if the kernel cannot do it.
std::optional<RelayPlan> plan_relay(const Product&, int shared_bytes);

// `p` is the convolution from dx to dy.
std::optional<RelayPlan> plan_relay_backward(const Product& p, const Correlation&,
                                             int64_t max_parts, int shared_bytes);

double cycles_of(const RelayPlan&);

void launch(device::Stream, RelayPlan, const reduce::SumPair& staged);

}  // namespace jax_ops::dense
