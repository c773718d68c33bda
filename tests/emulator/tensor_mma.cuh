// tcgen05.mma. B is in shared memory, and A is there or in TMEM.
#pragma once
#include "tensor_memory.cuh"

enum Kind : u32 { F16, F8F6F4, I8, MXF8F6F4, MXF4 };
constexpr u32 PATCH = 8;  // a square of sums that one thread keeps in registers

struct Operand {
  u64 descriptor;
  u32 element;
  bool mn_major;
  u32 block;  // values that share a scale, or 0 for the unscaled kinds
  bool e8m0;
  u32 scales;      // a TMEM address
  u32 first_byte;  // of each word of scales
  bool in_tmem;    // the descriptor is then an address: a lane has a row, packed into columns
};

static __device__ u32 element_of(u32 kind, u32 code) {
  if (kind == MXF4) {
    REQUIRE(code == 1, "the FP4 kinds take operand format 1");
    return E2M1;
  }
  REQUIRE(code < 2, "this operand format is not emulated");
  return (kind == F16 ? HALF : kind == I8 ? UINT8 : E4M3) + code;
}

// The scales of `row`, from the first that the MMA uses. All four lane quarters must hold them.
static __device__ u32 scales_of(const Operand& x, u32 owner, u32 row) {
  const u32* first = cell(owner, row % 32, bits(x.scales, 0, 16) + row / 32);
  u32 words[4];
  for (u32 i = 0; i < 4; ++i) words[i] = __ldcg(first + 32 * i * COLUMNS);
  REQUIRE((words[0] == words[1]) & (words[0] == words[2]) & (words[0] == words[3]),
          "scales differ between lane quarters");
  return words[0] >> 8 * x.first_byte;
}

// Reads `rows` rows from one CTA's shared memory, a line of 32 bytes at a time.
template <u32 ELEMENT>
static __device__ __noinline__ void read_as(Operand x, u32 cta_rank, u32 owner, u32 first_row,
                                            u32 rows, Values& values) {
  constexpr u32 SIZE = ELEMENT == E2M1 ? 4 : ELEMENT == HALF || ELEMENT == BFLOAT ? 16 : 8;
  constexpr u32 DEPTH = 256 / SIZE, EACH = 32 / SIZE;
  REQUIRE(!x.block || x.first_byte + DEPTH / x.block <= 4, "scale id past the end of its column");
  for (u32 row = 0; row < rows; ++row) {
    const u32 scales = x.block ? scales_of(x, owner, first_row + row) : 0;
    if (x.mn_major) {
      REQUIRE(!x.block, "scales on an MN-major operand are not emulated");
      for (u32 k = 0; k < DEPTH; ++k) {
        const u32 address = in_cta(locate(x.descriptor, k, row * SIZE / 8, true), cta_rank);
        values[k][first_row + row] = decode(load_shared(address), ELEMENT);
      }
      continue;
    }
    u32 words[8];
    for (u32 i = 0; x.in_tmem && i < 8; ++i)
      words[i] = __ldcg(cell(owner, bits(x.descriptor, 16, 16) + row, bits(x.descriptor, 0, 16) + i));
    for (u32 i = 0; !x.in_tmem && i < 8; i += 4)
      asm volatile("ld.volatile.shared::cluster.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(words[i]), "=r"(words[i + 1]), "=r"(words[i + 2]), "=r"(words[i + 3])
                   : "r"(in_cta(locate(x.descriptor, row, 4 * i, false), cta_rank))
                   : "memory");
#pragma unroll
    for (u32 i = 0; i < 8; ++i) {
      const u32 index = x.block == 16 ? i * EACH / 16 : i * EACH / 32;
      const float scale = x.block ? decode_scale(scales >> 8 * index, x.e8m0) : 1;
      for (u32 j = 0; j < EACH; ++j)
        values[i * EACH + j][first_row + row] = scale * decode(words[i] >> j * SIZE, ELEMENT);
    }
  }
}

template <u32 ELEMENT = E4M3, typename... Rest>
static __device__ void read(const Operand& x, Rest&&... rest) {
  if (x.element == ELEMENT) return read_as<ELEMENT>(x, rest...);
  if constexpr (ELEMENT < INT8) read<ELEMENT + 1>(x, rest...);
}

static __device__ void multiply_patch(const Values& a, const Values& b, u32 row, u32 column,
                                      u32 depth, float (&sums)[PATCH][PATCH]) {
#pragma unroll 2
  for (u32 k = 0; k < depth; ++k) {
    alignas(16) float left[PATCH], right[PATCH];
    for (u32 i = 0; i < PATCH; i += 4) {
      *(float4*)&left[i] = *(const float4*)&a[k][row + i];
      *(float4*)&right[i] = *(const float4*)&b[k][column + i];
    }
    for (u32 i = 0; i < PATCH; ++i)
      for (u32 j = 0; j < PATCH; ++j) sums[i][j] += left[i] * right[j];
  }
}

static __device__ void add_patch(u32* out, const float (&sums)[PATCH][PATCH], bool accumulate,
                                 bool integers) {
#pragma unroll
  for (u32 top = 0; top < PATCH; top += 4) {
    u32 old[4][PATCH];  // loaded together, to wait for them only once
    for (u32 i = 0; i < 4; ++i)
      for (u32 j = 0; j < PATCH; ++j) old[i][j] = __ldcg(out + (top + i) * COLUMNS + j);
    for (u32 i = 0; i < 4; ++i)
      for (u32 j = 0; j < PATCH; ++j) {
        const u32 before = accumulate ? old[i][j] : 0;
        const float sum = sums[top + i][j];
        const u32 total = __float_as_uint(__uint_as_float(before) + sum);
        __stcg(out + (top + i) * COLUMNS + j, integers ? before + int(sum) : total);
      }
  }
}

INSTRUCTION void bw_mma(u32 ctas, u32 kind, u32 block, u32 d, u64 a_descriptor, u64 b_descriptor,
                        u32 shape, u32 scale_a, u32 scale_b, u32 accumulate, u32 a_in_tmem) {
  const u32 rows = bits(shape, 24, 5) * 16 / ctas, n = bits(shape, 17, 6) * 8;
  const u32 depth = kind == F16 ? 16 : kind == MXF4 ? 64 : 32;
  const bool e8m0 = bits(shape, 23, 1), folded = ctas == 2 && rows == 64;
  const Operand a = {a_descriptor, element_of(kind, bits(shape, 7, 3)), bits(shape, 15, 1) == 1,
                     block, e8m0, scale_a, bits(shape, 29, 2), a_in_tmem == 1};
  const Operand b = {b_descriptor, element_of(kind, bits(shape, 10, 3)), bits(shape, 16, 1) == 1,
                     block, e8m0, scale_b, bits(shape, 4, 2), false};
  const float sign = bits(shape, 13, 1) ^ bits(shape, 14, 1) ? -1 : 1;
  REQUIRE(ctas == 1 || rank() % 2 == 0, "the even CTA of a pair issues its MMAs");
  REQUIRE((rows == 128 || rows == 64 && !block) && n && n <= 256 && n % (8 * ctas) == 0,
          "this MMA shape is illegal or not emulated");
  REQUIRE(block || bits(shape, 4, 2) == (kind == I8 ? 2 : 1),
          "only FP32 and INT32 accumulators are emulated");
  REQUIRE(!a.in_tmem || rows == 128 && !a.mn_major, "this layout of A in TMEM is not emulated");
  REQUIRE(!block || e8m0 || block == 16, "E4M3 scales need blocks of 16");

  Values &left = bw_scratch[cta()].values[0], &right = bw_scratch[cta()].values[1];
  for (u32 half = 0; half < ctas; ++half) {
    const u32 owner = cta() ^ half, each = n / ctas;
    read(a, rank() ^ half, owner, 0u, rows, left);
    for (u32 part = 0; part < ctas; ++part) read(b, rank() ^ part, owner, part * each, each, right);
    for (u32 row = 0; row < rows; row += PATCH)
      for (u32 column = 0; column < n; column += PATCH) {
        u32 lane = rows == 64 ? row / 16 * 32 + row % 16 : row;
        if (folded) lane = row + 64 * (column / each);
        const u32 top = bits(d, 16, 16) + lane;
        const u32 first = bits(d, 0, 16) + (folded ? column % each : column);
        cell(owner, top + PATCH - 1, first + PATCH - 1);
        u32* out = cell(owner, top, first);
        float sums[PATCH][PATCH] = {};
        multiply_patch(left, right, row, column, depth, sums);
        for (u32 i = 0; i < PATCH; ++i)
          for (u32 j = 0; j < PATCH; ++j) sums[i][j] *= sign;
        add_patch(out, sums, accumulate, kind == I8);
      }
  }
}
