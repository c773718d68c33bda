"""Configs, which dispatch chooses from, and specs, which hold all that a kernel is compiled for.

The MMA's operands are `mma_a` and `mma_b`. They are the GEMM's `a` and `b`, or `b` and `a` under
`swap_ab`. `tile_m` counts rows of `mma_a`, and `tile_n` counts rows of `mma_b`.
"""

from dataclasses import KW_ONLY, dataclass, replace
from functools import cache, cached_property, lru_cache
from math import gcd
from typing import Literal, TypeVar, cast

from cutegemm.common.host import limits
from cutegemm.core.gemm import GATES, GemmProblem, OperandType, PairWeights, is_weight_only
from cutegemm.formats.descriptors import FORMATS
from cutegemm.formats.numeric import ceil_div, itemsize

CHUNK_WORDS = 8  # block scales are copied 8 words of a row at a time, which is one 32-byte sector
ATOM_ROWS, ATOM_BYTES = 128, 512  # NVIDIA's swizzled layout keeps a word of so many rows together
BARRIER_BYTES = 384
FLAG_BYTES = 128  # in front of each warp's partial accumulators in the stream-K workspace
MAX_STAGES = 12
MAX_GROUPS = 1024
QUANTIZER_WARPS = 8
GROUP_TABLE_BYTES = 8 * (MAX_GROUPS + 2)  # the scheduler keeps two words for each group

SpecT = TypeVar("SpecT", bound="GemmSpec")


@dataclass(frozen=True)
class GemmConfig:
    tile_m: int
    tile_n: int
    tile_k: int  # the values of K in one pipeline stage
    _: KW_ONLY
    swap_ab: bool = False
    cluster: tuple[int, int] = (1, 1)  # the CTAs that share loads, along tile_m and tile_n
    ctas_per_sm: int = 1
    split_k: int = 1  # a run-time argument, so a change compiles nothing
    stream_k: bool = False  # all CTAs share the K tiles of the last wave
    # Scales that 16 bits cannot hold exactly go into the weight, rather than into FP32 sums.
    rounded: bool = False
    # If there are any, one build serves each of these as `tile_n`, which is then a run-time
    # argument too. A tile multiplies the narrowest that holds its rows. It needs `swap_ab`.
    widths: tuple[int, ...] = ()

    @cached_property
    def compiled(self) -> "GemmConfig":
        """What is left of it without the run-time arguments."""
        tile_n = max(self.widths, default=self.tile_n)
        is_same = self.split_k == 1 and tile_n == self.tile_n
        return self if is_same else replace(self, tile_n=tile_n, split_k=1)

    def options(self) -> dict[str, bool]:
        """The words that this kind of config adds to its text, and whether each one applies."""
        return {}

    def __str__(self) -> str:
        return self._text

    @cached_property
    def _text(self) -> str:
        """Tuned tables store this text, so it must not change."""
        words = {"swapped": self.swap_ab, **self.options(), "rounded": self.rounded}
        words |= {"stream-K": self.stream_k, f"split_k={self.split_k}": self.split_k > 1}
        tile = f"{self.tile_m}x{self.tile_n}x{self.tile_k}"
        return " ".join([tile, *(word for word, applies in words.items() if applies)])


@dataclass(frozen=True)
class BlockScaleSpec:
    """A scale that changes along K, and so is applied inside the main loop."""

    dtype: str
    rows: int
    group: int
    packed: bool  # the scales are bytes, four to a word; otherwise a word is one FP32 scale
    swizzled: bool
    aligned_words: bool  # each word can be copied from global memory as it is
    mma_kind: str | None
    repeats: int = 1  # the consecutive groups that take one stored scale


@dataclass(frozen=True)
class OperandSpec:
    """One operand of the MMA, seen as `[rows, K]`."""

    dtype: str
    packing: int = 1  # values in one element
    k_major: bool = True
    dequant: str | None = None  # the format's routine, if the kernel dequantises this operand
    block_scale: BlockScaleSpec | None = None
    row_scale: str | None = None  # the dtype of a scale that the epilogue applies
    uniform_scale: bool = False  # the epilogue's scale is the same for every row
    global_scale: bool = False
    global_rows: bool = False  # each row has its own
    zero_point: bool = False  # one comes with each block scale
    bias: str | None = None  # the dtype of a bias that runs along these rows
    gated: bool = False  # a tile takes 8 rows of the gate's weight, then 8 of "up", and so on
    input_dtype: str | None = None  # it arrives in this float dtype, and the kernel quantises it
    gathered: bool = False  # each of a tile's rows is a token's, and is loaded by `cp.async`

    @staticmethod
    def of(operand: OperandType, dequantized: bool = False) -> "OperandSpec":
        format, scale = operand.descriptor, operand.scale
        global_rows = operand.global_stride is not None
        spec = OperandSpec(
            operand.dtype,
            format.packing,
            operand.is_k_major,
            format.routine if dequantized else None,
            uniform_scale=not global_rows,
            global_scale=operand.global_scale,
            global_rows=global_rows,
            zero_point=operand.zero_point,
        )
        if scale is None:
            return spec
        if not scale.group:
            return replace(
                spec, row_scale=scale.dtype, uniform_scale=not (scale.rows or global_rows)
            )
        block_scale = BlockScaleSpec(
            scale.dtype,
            scale.rows,
            scale.group,
            format.microscaled,
            scale.swizzled,
            operand.has_aligned_scale_words,
            format.mma_kind,
        )
        return replace(spec, block_scale=block_scale)

    @property
    def bits(self) -> int:
        """The bits in one value."""
        return 8 * itemsize(self.dtype) // self.packing

    @property
    def has_epilogue_scale(self) -> bool:
        return self.row_scale is not None or self.global_scale

    def rows_per_scale(self, tile_rows: int) -> int:
        """How many of a tile's rows share a block scale, wherever the tile starts."""
        if self.block_scale is None:
            return tile_rows
        if self.block_scale.packed:  # each row has its own word
            return 1
        return gcd(tile_rows // 2 if self.gated else tile_rows, self.block_scale.rows)

    def block_scales(self, tile_rows: int) -> int:
        """How many block scales a tile needs for one group of K."""
        return tile_rows // self.rows_per_scale(tile_rows) if self.block_scale else 0

    def epilogue_params(self, tile_rows: int) -> int:
        """How many scales and biases a tile's epilogue needs."""
        return tile_rows * (self.has_epilogue_scale + (self.bias is not None))


@dataclass(frozen=True)
class GemmSpec:
    """One compiled GEMM. Each back end adds what follows from its own kind of config."""

    config: GemmConfig
    mma_a: OperandSpec
    mma_b: OperandSpec
    out_dtype: str
    activation: str | None
    promote_k: int  # the values of K between additions into FP32 registers, or 0 for none
    grouped: bool
    low_rank: bool
    masked: bool  # a dropout mask applies to the low-rank term
    batched: bool
    residual: str | None  # its dtype
    out_format: str | None
    aligned_out: bool  # the rows of the output and of the residual start and end on 16 bytes
    id_dtype: str | None  # of the experts' ids, where each row is a group of its own
    ragged_k: bool  # each product of a batch takes one group of K
    masked_rows: bool  # each group has an equal share of the rows, of which it uses the first few
    pair_weights: PairWeights | None
    _: KW_ONLY
    tma_scales: bool = False  # block scales come with the stages, rather than in chunks
    has_fp8_cvt: bool = True  # Ampere has no instruction that converts FP8
    has_pdl: bool = True  # the kernel may start beside the previous one, and so must wait for it

    @classmethod
    def of(
        cls: type[SpecT], problem: GemmProblem, config: GemmConfig, promote_k: int, **extra: bool
    ) -> SpecT:
        """`extra` holds the keyword fields, and those that a subclass adds.

        A tile that cannot quantise its result writes FP32 instead.
        """
        a, b = _operands(
            problem.a,
            problem.b,
            problem.bias_dtype,
            problem.gated,
            problem.unquantized_a,
            bool(problem.top_k),
            config.swap_ab,
        )
        spec = cls(
            config.compiled,
            a,
            b,
            problem.out_dtype,
            problem.activation,
            promote_k,
            problem.experts is not None,
            problem.low_rank is not None,
            problem.low_rank is not None and problem.low_rank.masked,
            problem.batches is not None,
            problem.residual.dtype if problem.residual else None,
            problem.out_format,
            limits.has_aligned_out(problem),
            problem.experts.id_dtype if problem.experts else None,
            problem.ragged_k,
            problem.experts is not None and problem.experts.masked,
            problem.pair_weights,
            **extra,
        )
        if spec.out_format and not spec.can_quantize_out:
            spec = replace(spec, out_dtype="float32", out_format=None)
        return cast(SpecT, _interned(spec))

    def as_mxfp8(self: SpecT) -> SpecT:
        """Repeats each E8M0 scale for every row, and every 32 values, that it covers."""

        def repeated(operand: OperandSpec) -> OperandSpec:
            scale = cast(BlockScaleSpec, operand.block_scale)
            own = replace(scale, group=32, packed=True, repeats=scale.group // 32)
            return replace(operand, block_scale=replace(own, mma_kind="mxf8f6f4"))

        return replace(self, mma_a=repeated(self.mma_a), mma_b=repeated(self.mma_b))

    @property
    def operands(self) -> tuple[OperandSpec, OperandSpec]:
        return self.mma_a, self.mma_b

    @property
    def tile(self) -> tuple[int, int, int]:
        return self.config.tile_m, self.config.tile_n, self.config.tile_k

    @property
    def m_mode(self) -> int:
        """The index of the GEMM's `a` in `operands`, which is also the index of M in `tile`."""
        return int(self.config.swap_ab)

    @property
    def cluster_size(self) -> int:
        return self.config.cluster[0] * self.config.cluster[1]

    @property
    def acc_warps(self) -> int:
        """The warps that hold one tile's accumulators."""
        raise NotImplementedError

    @property
    def consumer_warps(self) -> int:
        """The warps that run the epilogue, of any tile."""
        return self.acc_warps

    @property
    def stages(self) -> int:
        raise NotImplementedError

    @property
    def gated(self) -> bool:
        return self.activation in GATES

    @property
    def gathers(self) -> bool:
        return self.operands[self.m_mode].gathered

    @property
    def ends_inside_tile(self) -> bool:
        """Whether a tile's rows may end before the output's do, where TMA would not stop."""
        return self.grouped or bool(self.config.widths)

    @property
    def epilogue_columns(self) -> int:
        """The columns of accumulators that a warp gives to the epilogue at a time."""
        return self.tile[1]

    @property
    def out_columns(self) -> int:
        """How many of those are left after the gate."""
        return self.epilogue_columns // (2 if self.mma_b.gated else 1)

    @property
    def out_group(self) -> int:
        """The values of a quantised result that share a scale."""
        return FORMATS[self.out_format].group if self.out_format else 0

    @property
    def can_quantize_out(self) -> bool:
        """A warp must hold whole groups of a row."""
        return self.has_fp8_cvt and not (self.config.swap_ab or self.out_columns % self.out_group)

    @property
    def store_policy(self) -> Literal["direct", "smem", "tma"]:
        """How a kernel with store buffers stores. A swapped gate leaves rows too short for them."""
        if self.mma_a.gated:
            return "direct"
        return "tma" if self.aligned_out else "smem"

    @property
    def dequantizes(self) -> bool:
        """Whether `mma_a` is a quantised weight that is dequantised in registers."""
        return self.mma_a.dequant is not None

    @property
    def widens_fp4(self) -> bool:
        """Whether an MXFP4 weight becomes MXFP8 in registers, for a block-scaled MMA.

        TMA could pad each code to a byte instead, but only where K is a multiple of 128.
        """
        return self.mma_a.bits < self.mma_b.bits and not self.dequantizes

    @property
    def mma_a_dtype(self) -> str:
        """What the MMA takes, after any dequantising."""
        if not (self.dequantizes or self.widens_fp4):
            return self.mma_a.dtype
        return "float8_e4m3fn" if self.mma_b.bits == 8 else self.mma_b.dtype

    @property
    def dequant_reads_scales(self) -> bool:
        """Whether dequantising needs the chunk of block scales, for them or for zero points."""
        return self.dequantizes and (
            self.packed_scales or self.mma_a.zero_point or self.folds_scales
        )

    @property
    def folds_scales(self) -> bool:
        """Whether dequantising multiplies the block scales into the weight."""
        return self.dequantizes and self.mma_a.block_scale is not None and not self.promote_k

    @property
    def normalizes_scales(self) -> bool:
        """Whether it takes them relative to the largest in their row, to keep them in range."""
        return False

    @property
    def has_blackwell_cvt(self) -> bool:
        """Whether the GPU converts FP4 to 16 bits, and FP8 straight to BF16."""
        return False

    @property
    def has_stmatrix(self) -> bool:
        return True

    @property
    def packed_scales(self) -> bool:
        return self.mma_a.block_scale is not None and self.mma_a.block_scale.packed

    @property
    def block_scaled_mma(self) -> str | None:
        """The kind of block-scaled MMA, if the MMA itself applies the block scales."""
        scale = self.mma_b.block_scale
        return scale.mma_kind if scale and not self.dequantizes else None

    @property
    def scale_word_k(self) -> int:
        """The values of K that one word of block scales covers."""
        scale = self.mma_a.block_scale
        if scale and scale.packed:
            return 4 * scale.group
        return self.promote_k or (scale.group if scale else 0)

    @property
    def chunk_k_tiles(self) -> int:
        """The K tiles that one chunk of block scales covers."""
        return CHUNK_WORDS * (self.scale_word_k or self.tile[2]) // self.tile[2]

    @property
    def split_k_multiple(self) -> int:
        """K is split on multiples of this, so that each part has whole tiles and scale words."""
        return max(self.tile[2], self.scale_word_k)

    # Shared memory holds the operands' stages, the block scales and the epilogue's parameters.

    @property
    def stage_bytes(self) -> int:
        tile_m, tile_n, tile_k = self.tile
        return (tile_m * self.mma_a.bits + tile_n * self.mma_b.bits) * tile_k // 8

    @property
    def block_scales(self) -> tuple[int, int]:
        return self.mma_a.block_scales(self.tile[0]), self.mma_b.block_scales(self.tile[1])

    @property
    def scale_row(self) -> tuple[int, int]:
        """In the row of words for one group of K: where those of `mma_b` start, and its pitch.

        The start is even, for reads in pairs. An odd multiple of 4 words avoids bank conflicts.
        """
        a, b = self.block_scales
        start = a + a % 2
        return start, (start + b + 3) // 8 * 8 + 4

    @property
    def scale_stages(self) -> int:
        return 3 if self.dequantizes or self.packed_scales else 2

    @property
    def zero_point_pitch(self) -> int:
        """The bytes of zero points for one group of K. They follow all the scales."""
        return (self.tile[0] + 4) * self.mma_a.zero_point

    @property
    def stage_scale_words(self) -> int:
        return ceil_div(self.tile[2], self.scale_word_k) if self.tma_scales else 0

    @property
    def stage_scale_bytes(self) -> int:
        atoms = sum(ceil_div(rows, ATOM_ROWS) for rows in self.tile[:2])
        return ATOM_BYTES * atoms * self.stage_scale_words

    @property
    def scale_bytes(self) -> int:
        """Of all the chunks."""
        if self.tma_scales:
            return 0
        row_bytes = 4 * self.scale_row[1] * any(self.block_scales) + self.zero_point_pitch
        return self.scale_stages * CHUNK_WORDS * row_bytes

    @property
    def input_scale_bytes(self) -> int:
        """A kernel that quantises `mma_b` keeps the scales of each stage, or each row's maxima."""
        scale, (_, tile_n, tile_k) = self.mma_b.block_scale, self.tile
        words = MAX_STAGES * tile_k // scale.group if scale else QUANTIZER_WARPS
        return 4 * words * tile_n if self.mma_b.input_dtype else 0

    @property
    def token_bytes(self) -> int:
        return 256 * ceil_div(self.tile[self.m_mode], 64) * self.gathers

    @property
    def epilogue_param_stages(self) -> int:
        return 1

    @property
    def epilogue_param_bytes(self) -> int:
        count = self.mma_a.epilogue_params(self.tile[0]) + self.mma_b.epilogue_params(self.tile[1])
        return 4 * self.epilogue_param_stages * count

    @property
    def other_smem_bytes(self) -> int:
        """All shared memory but the stages and the store buffers."""
        table = GROUP_TABLE_BYTES * (self.grouped or self.ragged_k) + self.token_bytes
        scales = self.scale_bytes + self.input_scale_bytes
        return BARRIER_BYTES + scales + self.epilogue_param_bytes + table

    @property
    def store_buffers(self) -> tuple[int, int]:
        """How many store buffers each warp has, and how many accumulator columns each holds."""
        return 0, 0

    def can_split(self, splits: int) -> bool:
        """A CTA that splits K has one tile, and receives partial accumulators in its stages."""
        parts = ceil_div(self.acc_warps, splits) * (splits - 1)
        received = parts * 4 * self.tile[0] * self.tile[1] // self.acc_warps
        return received <= self.stages * self.stage_bytes and self.has_uniform_k

    @property
    def starts_inside_k_tile(self) -> bool:
        """Whether a group of K starts inside a K tile, because TMA cannot start a row anywhere."""
        return self.ragged_k and (self.mma_a.k_major or self.mma_b.k_major)

    @property
    def has_uniform_k(self) -> bool:
        """Whether each tile takes all of K and treats it alike, as a split of K assumes."""
        return not (self.config.stream_k or self.grouped or self.masked or self.ragged_k)


@dataclass(frozen=True)
class MmaSyncConfig(GemmConfig):
    """The config of a kernel that multiplies with `mma.sync`."""

    warps: tuple[int, int]  # the warps that multiply, along tile_m and tile_n
    stages: int = 2
    pingpong: bool = False  # two sets of such warps take whole tiles in turn

    def options(self) -> dict[str, bool]:
        return {
            f"warps={self.warps[0]}x{self.warps[1]} stages={self.stages}": True,
            "ping-pong": self.pingpong,
            f"resident={self.ctas_per_sm}": self.ctas_per_sm > 1,
        }


@dataclass(frozen=True)
class MmaSyncSpec(GemmSpec):
    config: MmaSyncConfig
    fp16_acc: bool
    fixed_k_order: bool  # every tile must feed K to the MMAs in one order, for `batch_invariant`

    @property
    def unit_scales(self) -> bool:
        """Whether FP8 goes through sm120's block-scaled MMA, with scales of 1."""
        return False

    @property
    def acc_warps(self) -> int:
        return self.config.warps[0] * self.config.warps[1]

    @property
    def warp_tile(self) -> tuple[int, int]:
        return self.tile[0] // self.config.warps[0], self.tile[1] // self.config.warps[1]

    @property
    def epilogue_columns(self) -> int:
        return self.warp_tile[1]

    @property
    def stages(self) -> int:
        return self.config.stages

    @property
    def store_width(self) -> int:
        """The columns of accumulators in the widest store buffer."""
        return gcd(self.out_columns, 128 // itemsize(self.out_dtype))

    @property
    def defers_last_mmas(self) -> bool:
        """Whether a K tile's last MMAs are issued after the next one's first loads."""
        is_plain = self.mma_a.bits == self.mma_b.bits and not self.packed_scales
        return is_plain and not (self.promote_k or self.masked)

    @property
    def run_k(self) -> int:
        """The consecutive values of K that a lane takes of a quantised weight, and so of `mma_b`.

        The order of K does not matter to a sum, but an MMA must stay under one scale of the sums.
        With 32 bytes of `mma_b` for each lane, its loads have no bank conflicts.
        """
        span = min(1024 // self.mma_b.bits, self.promote_k or self.tile[2], self.tile[2])
        return span // 4 if self.dequantizes and self.mma_b.k_major else 0

    @property
    def interleaves(self) -> bool:
        """Whether `mma_b` may take the order in which 4-bit codes are cheapest with no `cvt`."""
        is_4_by_16 = self.mma_a.bits == 4 and self.mma_b.bits == 16
        return is_4_by_16 and self.warp_tile[1] <= self.warp_tile[0] and not self.fixed_k_order

    @property
    def smem_bytes(self) -> int:
        return self.stages * (self.stage_bytes + self.stage_scale_bytes) + self.other_smem_bytes

    @property
    def ldmatrix_bytes(self) -> float:
        """What all warps read from shared memory for one K tile."""
        warp_m, warp_n = self.warp_tile
        bits = warp_m * self.mma_a.bits + warp_n * self.mma_b.bits
        return self.acc_warps * bits * self.tile[2] / 8


@lru_cache(64)  # dispatch asks again for each config
def _operands(
    a: OperandType,
    b: OperandType,
    bias: str | None,
    gated: bool,
    source: OperandType | None,
    gathered: bool,
    swap_ab: bool,
) -> tuple[OperandSpec, OperandSpec]:
    # Only a wide `mma_b` gains from a uniform scale. Elsewhere one kernel serves both kinds.
    activations = replace(OperandSpec.of(a), uniform_scale=False, gathered=gathered)
    if source and swap_ab:  # a uniform scale is then a calibrated one
        is_uniform = a.scale is not None and not a.scale.rows
        activations = replace(activations, input_dtype=source.dtype, uniform_scale=is_uniform)
    weight = replace(OperandSpec.of(b, dequantized=is_weight_only(a, b)), bias=bias, gated=gated)
    weight = replace(weight, uniform_scale=weight.uniform_scale and not (swap_ab or gated))
    return (weight, activations) if swap_ab else (activations, weight)


@cache
def _interned(spec: GemmSpec) -> GemmSpec:
    """Equal specs become one object, so that their cached properties are computed once."""
    return spec
