// Hopper's copy engine, which moves a box between an array and shared memory at one thread's
// request. The host twin is tests/emulator/device/boxes.cuh.
#pragma once

#include <cuda.h>

#include "device/hopper.cuh"

namespace jax_ops::device {

using TensorMap = CUtensorMap;

inline TensorMap make_tensor_map(const Boxes& boxes) {
  static const auto encode = [] {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                           cudaEnableDefault),
          "finding cuTensorMapEncodeTiled");
    if (!function) throw std::runtime_error("the driver has no cuTensorMapEncodeTiled");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  // A box has at most 256 elements each way, so the map counts in the widest elements that it can.
  const int unit = boxes.rounded ? 4 : 8;
  const auto type =
      boxes.rounded ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 : CU_TENSOR_MAP_DATA_TYPE_UINT64;
  const cuuint64_t extents[] = {boxes.extents[0] / unit, boxes.extents[1], boxes.extents[2],
                                boxes.extents[3]};
  const cuuint32_t box[] = {cuuint32_t(boxes.line_bytes / unit), cuuint32_t(boxes.lines), 1, 1},
                   steps[] = {1, 1, 1, 1};
  TensorMap map;
  const CUresult status = encode(
      &map, type, 4, boxes.data, extents, boxes.strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
      boxes.swizzled ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
      CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS)
    throw std::runtime_error("cuTensorMapEncodeTiled failed with error " + std::to_string(status));
  return map;
}

// Starts to bring a box to L2.
JAX_OPS_DEVICE void tma_prefetch(const TensorMap& map, int vector, int line, int plane,
                                 int volume) {
  JAX_OPS_HOPPER("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
                 "r"(2 * vector), "r"(line), "r"(plane), "r"(volume));
}

// Copies a box to its array, for what was fenced and then passed a barrier. What lies outside the
// array is left out.
JAX_OPS_DEVICE void tma_store(const void* from, const TensorMap& map, int vector, int line,
                              int plane, int volume) {
  JAX_OPS_HOPPER(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5}], [%0];" ::"r"(
          shared_address(from)),
      "l"(&map), "r"(2 * vector), "r"(line), "r"(plane), "r"(volume));
}

JAX_OPS_DEVICE void bulk_store(void* to, const void* from, int bytes) {
  JAX_OPS_HOPPER("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to),
                 "r"(shared_address(from)), "r"(bytes));
}

// Waits until the thread's stores have read their shared memory.
JAX_OPS_DEVICE void await_stores() {
  JAX_OPS_HOPPER("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::);
}

// Counts the threads and the bytes that arrive, round after round. It lives in shared memory.
class Mbarrier {
 public:
  JAX_OPS_DEVICE void prepare(int threads = 1) {
    JAX_OPS_HOPPER("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                   "r"(threads));
  }

  // Whoever waits for the round sees what the thread did before.
  JAX_OPS_DEVICE void arrive() {
    JAX_OPS_HOPPER("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)));
  }

  // Arrives once each `cp_async` that the thread has started is done.
  JAX_OPS_DEVICE void arrive_after_copies() {
    JAX_OPS_HOPPER(
        "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this)));
  }

  // Before the last thread arrives, makes the round wait for bytes from the copy engine too.
  JAX_OPS_DEVICE void add_bytes(int bytes) {
    JAX_OPS_HOPPER("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                   "r"(bytes));
  }

  // Adds bytes and arrives. A barrier orders threads but not the copy engine: the fence puts the
  // copies after `prepare`, and after all that the block did before its last barrier.
  JAX_OPS_DEVICE void expect(int bytes) {
    fence_proxy_async();
    JAX_OPS_HOPPER(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
        "r"(bytes));
  }

  // `to` is aligned to 128 bytes, and the box begins at vector `vector` of line `line`. What lies
  // outside the array arrives as zeros.
  JAX_OPS_DEVICE void tma_load(void* to, const TensorMap& map, int vector, int line, int plane,
                               int volume) {
    JAX_OPS_HOPPER(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, "
        "{%2, %3, %4, %5}], [%6];" ::"r"(shared_address(to)),
        "l"(&map), "r"(2 * vector), "r"(line), "r"(plane), "r"(volume), "r"(shared_address(this)));
  }

  JAX_OPS_DEVICE void bulk_load(void* to, const void* from, int bytes) {
    JAX_OPS_HOPPER(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
            "r"(shared_address(to)),
        "l"(from), "r"(bytes), "r"(shared_address(this)));
  }

  // Waits for the end of this round or the last, given its number modulo 2. Round -1 has ended.
  JAX_OPS_DEVICE void await(int parity) {
    JAX_OPS_HOPPER(
        "{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra "
        "again;}" ::"r"(shared_address(this)),
        "r"(parity));
  }

 private:
  uint64_t state_;
};

}  // namespace jax_ops::device
