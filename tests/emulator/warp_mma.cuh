// sm120's block-scaled mma.sync: 16 rows by 8 columns, with 32 FP8 or 64 FP4 values of K.
#pragma once
#include "common.cuh"

// This lane's accumulator `index`. `scales` is how many scales a row has.
INSTRUCTION float bw_warp_mma(u32 index, u32 a_element, u32 b_element, u32 scales, u32 e8m0, u32 a0,
                              u32 a1, u32 a2, u32 a3, u32 b0, u32 b1, u32 scale_a, u32 byte_a,
                              u32 thread_a, u32 scale_b, u32 byte_b, u32 thread_b) {
  const u32 group = thread() % 32 / 4, lower = index / 2, column = 2 * (thread() % 4) + index % 2;
  const u32 size = a_element == E2M1 ? 4 : 8;
  REQUIRE(byte_a % scales == 0 && byte_b % scales == 0 && byte_a < 4 && byte_b < 4 &&
              thread_a < 2 && thread_b < 4,
          "illegal scale selector");
  const u32 row_scales = __shfl_sync(~0u, scale_a, 4 * group + 2 * thread_a + lower) >> 8 * byte_a;
  const u32 column_scales = __shfl_sync(~0u, scale_b, 4 * column + thread_b) >> 8 * byte_b;
  float sum = 0;
  for (u32 word = 0; word < 8; ++word) {
    const u32 mine = word < 4 ? (lower ? a1 : a0) : (lower ? a3 : a2);
    const u32 a = __shfl_sync(~0u, mine, 4 * group + word % 4);
    const u32 b = __shfl_sync(~0u, word < 4 ? b0 : b1, 4 * column + word % 4);
    float part = 0;
    for (u32 bit = 0; bit < 32; bit += size)
      part += decode(a >> bit, a_element) * decode(b >> bit, b_element);
    const u32 shift = 8 * (word * scales / 8);
    sum += part * decode_scale(row_scales >> shift, e8m0) *
           decode_scale(column_scales >> shift, e8m0);
  }
  return sum;
}
