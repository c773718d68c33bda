// What the emulated instructions share. Each completes in the thread that issues it.
#pragma once
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstdint>
#include <cstdio>

#define INSTRUCTION extern "C" __device__ __noinline__
#define REQUIRE(ok, why)                                        \
  do {                                                          \
    if (!(ok)) {                                                \
      printf("emulated Blackwell, CTA %u: " why "\n", cta());   \
      __trap();                                                 \
    }                                                           \
  } while (0)

using u32 = uint32_t;
using u64 = uint64_t;

constexpr u32 NAN_BITS = 0xffffffff;
enum Element : u32 { E4M3, E5M2, E2M1, HALF, BFLOAT, UINT8, INT8 };

static __device__ u32 bits(u64 word, int low, int count) {
  return (word >> low) & ((1ull << count) - 1);
}

static __device__ u32 thread() {
  return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
}

static __device__ u32 rank() { return __clusterRelativeBlockRank(); }

// CTAs are numbered cluster by cluster, so the other half of a pair is cta() ^ 1.
static __device__ u32 cta() {
  const dim3 id = __clusterIdx(), size = __clusterGridDimInClusters();
  return (id.x + size.x * (id.y + size.y * id.z)) * __clusterSizeInBlocks() + rank();
}

static __device__ u32 in_cta(u32 address, u32 cta_rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(cta_rank));
  return address;
}

// The word that holds a byte, shifted so that the byte comes first.
static __device__ u32 load_shared(u32 address) {
  u32 word;
  asm volatile("ld.volatile.shared::cluster.u32 %0, [%1];"
               : "=r"(word)
               : "r"(address & ~3u)
               : "memory");
  return word >> 8 * (address & 3);
}

static __device__ float decode(u32 raw, u32 element) {
  switch (element) {
    case E4M3: return __half2float(__nv_cvt_fp8_to_halfraw(raw & 255, __NV_E4M3));
    case E5M2: return __half2float(__nv_cvt_fp8_to_halfraw(raw & 255, __NV_E5M2));
    case E2M1: return (raw & 8 ? -0.5f : 0.5f) * (0xc8643210u >> 4 * (raw & 7) & 15);
    case HALF: return __half2float(__ushort_as_half(raw));
    case BFLOAT: return __uint_as_float(raw << 16);
    case UINT8: return uint8_t(raw);
    default: return int8_t(raw);
  }
}

static __device__ float decode_scale(u32 raw, bool e8m0) {
  raw &= 255;
  if (!e8m0) return decode(raw & 127, E4M3);
  return __uint_as_float(raw == 255 ? NAN_BITS : raw ? raw << 23 : 1 << 22);
}

// cvt.rn.f16x2.e2m1x2. The upper four bits give the upper half.
INSTRUCTION u32 bw_fp4_pair(u32 byte) {
  const auto half_bits = [](u32 code) { return u32(__half_as_ushort(decode(code, E2M1))); };
  return half_bits(byte & 15) | half_bits(byte >> 4 & 15) << 16;
}
