// Tensor memory (TMEM), kept in global memory, and the instructions that move its data.
#pragma once
#include "common.cuh"

constexpr u32 MAX_CTAS = 512, LANES = 128, COLUMNS = 512;

using Values = float[64][256];  // an MMA operand's scaled values, as [k][row]

struct Scratch {
  u32 tmem[LANES][COLUMNS];
  Values values[2];
};
static_assert(sizeof(Scratch) * MAX_CTAS == 192 << 20, "SCRATCH_BYTES in link.py must match");

// One for each CTA. All kernels share them, or a run of the suite would need over 100 GB.
__device__ u64 bw_scratch_address = 0x6863746172637321;  // "!scratch", which loader.c replaces
#define bw_scratch reinterpret_cast<Scratch*>(bw_scratch_address)
__device__ u32 bw_allocated[MAX_CTAS];  // one bit for each 32 columns

static __device__ u32* cell(u32 owner, u32 lane, u32 column) {
  REQUIRE(lane < LANES && column < COLUMNS && bw_allocated[owner] >> column / 32 & 1,
          "TMEM access outside the allocation");
  return &bw_scratch[owner].tmem[lane][column];
}

// The shared-memory address of byte `along` of line `across` of a matrix descriptor.
// K-major: lines are rows, and bytes run along K. MN-major: the other way round.
static __device__ u32 locate(u64 descriptor, u32 across, u32 along, bool mn_major) {
  const u32 start = bits(descriptor, 0, 14) << 4, mode = bits(descriptor, 61, 3);
  REQUIRE(bits(descriptor, 46, 2) == 1, "matrix descriptor without version 1 at bit 46");
  REQUIRE(mode % 2 == 0 && bits(descriptor, 49, 4) == 0, "this descriptor mode is not emulated");
  const bool exchanged = mn_major && !mode;
  const u32 leading = bits(descriptor, exchanged ? 32 : 16, 14) << 4;
  const u32 stride = bits(descriptor, exchanged ? 16 : 32, 14) << 4;
  const u32 shift = mode ? 8 - mode / 2 : 4, width = 1 << shift;
  const u32 line = start + across / 8 * stride + across % 8 * width;
  const u32 address = line + (along >> shift) * leading + (along & width - 1);
  return address ^ (address >> 7 & (width / 16 - 1)) << 4;
}

INSTRUCTION void bw_alloc(u32 destination, u32 columns) {
  REQUIRE(cta() < MAX_CTAS, "grid too large to emulate");
  REQUIRE(columns >= 32 && columns <= COLUMNS && !(columns & columns - 1),
          "TMEM columns must be a power of two from 32 to 512");
  const u32 wanted = (1u << columns / 32) - 1, taken = bw_allocated[cta()];
  int unit = (COLUMNS - columns) / 32;  // from the top, so that code which assumes column 0 fails
  while (unit >= 0 && taken & wanted << unit) unit -= columns / 32;
  REQUIRE(unit >= 0, "TMEM is full, or an earlier launch never freed it");
  for (u32 lane = 0; lane < LANES; ++lane)
    for (u32 column = thread() % 32; column < columns; column += 32)
      __stcg(&bw_scratch[cta()].tmem[lane][unit * 32 + column], NAN_BITS);
  __syncwarp();
  bw_allocated[cta()] = taken | wanted << unit;
  asm volatile("st.shared.u32 [%0], %1;" ::"r"(destination), "r"(unit * 32) : "memory");
  __threadfence();
  __syncwarp();
}

INSTRUCTION void bw_dealloc(u32 address, u32 columns) {
  const u32 freed = ((1u << columns / 32) - 1) << bits(address, 0, 16) / 32;
  if (thread() % 32 == 0) atomicAnd(&bw_allocated[cta()], ~freed);
}

// The cell behind register `index` of a tcgen05.ld or tcgen05.st that is `width` bits wide.
INSTRUCTION u32* bw_register_cell(u32 address, u32 width, u32 index) {
  const u32 t = thread() % 32;
  u32 lane = bits(address, 16, 16), column = bits(address, 0, 16);
  if (width == 32) lane += t, column += index;
  if (width == 64) lane += t / 4 + 8 * (t % 2), column += t / 2 % 2 + 2 * index;
  if (width == 128) lane += t / 4 + 8 * (index % 2), column += t % 4 + 4 * (index / 2);
  if (width == 256) {
    lane += t / 4 + 8 * (index / 2 % 2);
    column += 2 * (t % 4) + index % 2 + 8 * (index / 4);
  }
  REQUIRE(lane / 32 == thread() / 32 % 4, "a warp reaches only its own quarter of the TMEM lanes");
  return cell(cta(), lane, column);
}

// tcgen05.cp.32x128b.warpx4
INSTRUCTION void bw_copy_scales(u32 ctas, u32 address, u64 descriptor) {
  for (u32 half = 0; half < ctas; ++half)
    for (u32 row = 0; row < 32; ++row)
      for (u32 column = 0; column < 4; ++column) {
        const u32 source = in_cta(locate(descriptor, row, 4 * column, false), rank() ^ half);
        const u32 word = load_shared(source), target = bits(address, 0, 16) + column;
        for (u32 quarter = 0; quarter < 4; ++quarter)
          __stcg(cell(cta() ^ half, row + 32 * quarter, target), word);
      }
}

// `mask` names the CTAs to signal; 0 signals the barrier's own.
INSTRUCTION void bw_commit(u32 barrier, u32 mask) {
  __threadfence();
  for (u32 target = 0; target < 16; ++target) {
    if (mask ? !(mask >> target & 1) : target != 0) continue;
    const u32 address = mask ? in_cta(barrier, target) : barrier;
    asm volatile("mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%0];" ::"r"(address)
                 : "memory");
  }
}
