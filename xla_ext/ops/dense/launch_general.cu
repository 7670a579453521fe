#include "base/shape.h"
#include "device/launch.cuh"
#include "ops/dense/general.cuh"

namespace jax_ops::dense {

void launch_general(device::Stream stream, const Product& p) {
  const int64_t tiles = ceil_div(p.outs, kGeneralOuts);
  const int64_t threads = checked_product(p.groups * p.batch * p.sets * tiles, p.count * p.phases);
  visit_float(p.type, [&]<typename T>(T) {
    device::launch(stream, {ceil_div(threads, kGeneralThreads), kGeneralThreads},
                   GeneralProduct<T>{p, Divider(p.phases), Divider(p.count), Divider(tiles),
                                     Divider(p.sets), Divider(p.batch)});
  });
}

void launch_general(device::Stream stream, const Correlation& c, int64_t parts) {
  const int64_t terms = c.channels * c.taps + 1, warps = parts * c.groups * c.sets * c.outs * terms;
  visit_float(c.type, [&]<typename T>(T) {
    device::launch(stream, {ceil_div(warps * kWarp, kGeneralThreads), kGeneralThreads},
                   GeneralCorrelation<T>{c, parts, Divider(terms), Divider(c.taps), Divider(c.outs),
                                         Divider(c.sets), Divider(c.groups), Divider(c.count)});
  });
}

}  // namespace jax_ops::dense
