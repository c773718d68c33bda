// TMA loads with cta_group::2, and with 4-bit elements. These read CUDA 13's tensor map bits.
//
// Hopper's TMA cannot signal the other CTA of a pair. So the load goes to a private barrier in
// the reserved first KiB of shared memory, and bw_finish_pair_load passes data and signal on.
#pragma once
#include "common.cuh"

static __device__ u32 private_barrier() { return in_cta(0x300 + 8 * (thread() / 32), rank()); }

static __device__ u32 box_bytes(const u32* map) {
  const u64 sizes = 0x28442884421;  // one hex digit for each element format
  u32 bytes = bits(sizes, 4 * bits(map[2], 7, 4), 4) * (bits(map[13], 24, 8) + 1);
  for (int dimension = 0; dimension < 4; ++dimension) bytes *= bits(map[14], 8 * dimension, 8) + 1;
  return bytes;
}

// loader.c retypes a 4-bit tensor map as bytes, and marks it in its unused last word.
INSTRUCTION int bw_inner_coordinate(const u32* map, int coordinate) {
  return map[31] == 0xf4f4f4f4 ? coordinate >> 1 : coordinate;
}

INSTRUCTION u32 bw_start_pair_load(const u32* map) {
  asm volatile(
      "mbarrier.init.shared.b64 [%0], 1; fence.proxy.async;"
      "mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(private_barrier()),
      "r"(box_bytes(map))
      : "memory");
  return private_barrier();
}

INSTRUCTION void bw_finish_pair_load(const u32* map, u32 destination, u32 barrier, u32 mask) {
  asm volatile(
      "{ .reg .pred p; W: mbarrier.try_wait.parity.shared.b64 p, [%0], 0; @!p bra W;"
      "mbarrier.inval.shared.b64 [%0]; }" ::"r"(private_barrier())
      : "memory");
  const u32 bytes = box_bytes(map);
  u32 barrier_rank;
  asm("getctarank.shared::cluster.u32 %0, %1;" : "=r"(barrier_rank) : "r"(barrier));
  if (!mask) mask = 1 << rank();
  REQUIRE(mask >> rank() & 1, "a multicast that leaves out its own CTA is not emulated");
  for (u32 target = 0; target < 16; ++target) {
    if (!(mask >> target & 1)) continue;
    for (u32 at = destination; target != rank() && at < destination + bytes; at += 4)
      asm volatile("st.shared::cluster.u32 [%0], %1;" ::"r"(in_cta(at, target)),
                   "r"(load_shared(at))
                   : "memory");
    __threadfence();
    const u32 signalled = in_cta(barrier, target & ~1u | barrier_rank & 1);
    asm volatile("mbarrier.complete_tx.relaxed.cluster.shared::cluster.b64 [%0], %1;"
                 :
                 : "r"(signalled), "r"(bytes)
                 : "memory");
  }
}
