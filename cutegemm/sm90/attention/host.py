"""Hopper's attention kernel as dispatch sees it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from cutegemm.common.host.launch import address, ensure_context
from cutegemm.core.attention import (
    AttentionArgs,
    AttentionProblem,
    InputPreparer,
    PreparedInputs,
    heads_in_l2,
    padded_head_dim,
    quantized_keys_like,
    tma_strides,
)
from cutegemm.core.build import Build
from cutegemm.core.gpu import Gpu
from cutegemm.core.kernel import Copy, Kernel, Launch, LayoutLaunch, copy_of
from cutegemm.core.torch_private import allocator
from cutegemm.formats.numeric import ceil_div, itemsize
from cutegemm.jit.cache import load
from cutegemm.jit.ffi import tvm_ffi

QK_DTYPES = {"int8": "int8", "fp8": "float8_e4m3fn"}
SMEM_BYTES, MAX_STAGES = 226 * 1024, 4
WARPGROUP_ROWS = 64
STATIC_TILES = 3  # a CTA takes this many tiles by its index, and then asks a counter for more


@dataclass(frozen=True)
class Sm90AttentionSpec:
    dtype: str
    qk_dtype: str  # of the operands of Q @ K.T
    pv_dtype: str
    head_dim: int  # both are rounded up to a multiple of 64
    v_dim: int
    tile_q: int  # a CTA's rows
    tile_kv: int
    tile_heads: int  # with several, each warpgroup of a cluster has the same queries of one head
    packed: bool
    window: bool
    softcap: bool
    key_mask: bool
    sinks_dtype: str | None
    restores_mean: bool  # the softmax needs what removing the keys' mean took from the scores

    @staticmethod
    def of(problem: AttentionProblem) -> "Sm90AttentionSpec":
        sizes = problem.head_dim, problem.v_dim or problem.head_dim
        head_dim, v_dim = (64 * ceil_div(size, 64) for size in sizes)
        is_8_bit, tile_kv = bool(problem.qk or problem.pv), 128
        if head_dim + v_dim > 320 or v_dim > 128:  # the registers or the stages would not fit
            tile_kv = 64 if is_8_bit else 96 if max(head_dim, v_dim) == 192 else 80
        # At a head size of 64 the softmax takes longest, and a third warpgroup hides more of it.
        tile_q = 192 if head_dim == v_dim == 64 and not is_8_bit else 128
        # Several heads in a tile waste less on the diagonal, but only with short blocks of keys.
        tile_heads = problem.group if tile_kv < 128 and not is_8_bit else 1
        return Sm90AttentionSpec(
            problem.dtype,
            QK_DTYPES[problem.qk] if problem.qk else problem.dtype,
            "float8_e4m3fn" if problem.pv else problem.dtype,
            head_dim,
            v_dim,
            tile_q,
            tile_kv,
            tile_heads,
            problem.packed,
            "window" in problem.options,
            "softcap" in problem.options,
            "key_mask" in problem.options,
            problem.sinks_dtype,
            problem.restores_mean,
        )

    @property
    def consumers(self) -> int:
        return self.tile_q // WARPGROUP_ROWS

    @property
    def cluster_size(self) -> int:
        """The CTAs that share a tile. Each loads a part of the keys and values for them all."""
        return ceil_div(self.tile_heads, self.consumers)

    @property
    def tile_queries(self) -> int:
        """Of each head."""
        return self.tile_q * self.cluster_size // self.tile_heads

    @property
    def quantizes_qk(self) -> bool:
        return self.qk_dtype != self.dtype

    @property
    def quantizes_pv(self) -> bool:
        return self.pv_dtype != self.dtype

    @property
    def q_in_registers(self) -> bool:
        """Elsewhere the registers are too few, and wgmma reads Q from shared memory."""
        is_small = self.v_dim <= 128 and self.head_dim * itemsize(self.qk_dtype) <= 256
        return is_small and self.consumers == 2 and not self.quantizes_pv

    @property
    def stages_q(self) -> bool:
        """Whether the quantised Q goes back to shared memory."""
        return self.quantizes_qk and not self.q_in_registers

    @property
    def q_stages(self) -> int:
        """Of each warpgroup, so that its next queries need not wait for the others."""
        return 2 if self.consumers > 2 else 1

    @property
    def stages(self) -> int:
        q = (2 * self.q_stages + self.stages_q) * self.tile_q * self.head_dim
        key = self.head_dim * itemsize(self.qk_dtype) + self.v_dim * itemsize(self.pv_dtype)
        return min((SMEM_BYTES - q) // (self.tile_kv * key), MAX_STAGES)


@dataclass(frozen=True)
class Sm90Attention(Kernel[AttentionProblem, None, AttentionArgs]):
    # Triton supplies this. It takes the keys in a block, and whether V's are in wgmma's order.
    prepare_inputs: Callable[[AttentionArgs, Gpu, int, bool], InputPreparer | None]

    name, problem_type = "sm90.attention", AttentionProblem

    def refusal(self, problem: AttentionProblem, gpu: Gpu) -> str | None:
        if gpu.arch != "sm90":
            return f"it needs an sm90 GPU, not {gpu.arch}"
        if problem.head_dim % (16 if problem.qk else 8) or problem.v_dim % 8:
            return "it needs head sizes that are multiples of 8, or of 16 for qk"
        if problem.pv and (problem.v_dim or problem.head_dim) > 128:
            return "it has the registers for pv up to a head size of 128"
        if not gpu.fits_cluster(Sm90AttentionSpec.of(problem).cluster_size):
            return "it needs a cluster of two CTAs"
        if not problem.positive_scale:
            return "it needs a scale above zero"
        return None if problem.aligned else "it needs every row of q, k and v to start on 16 bytes"

    def family(self, problem: AttentionProblem, config: None) -> str:
        spec = Sm90AttentionSpec.of(problem)
        words = f"qk={problem.qk}", f"pv={problem.pv}", f"D={spec.head_dim}/{spec.v_dim}"
        features = ["packed"] * spec.packed + ["key_mask"] * spec.key_mask
        features += [f"heads={spec.tile_heads}"] * (spec.tile_heads > 1)
        return ", ".join([self.name, problem.dtype, *words, *features])

    def builds(self, problem: AttentionProblem, config: None, gpu: Gpu) -> list[Build]:
        spec = Sm90AttentionSpec.of(problem)
        return [Build(self.name, "cutegemm.sm90.attention.kernel", spec, gpu.target)]

    def copies(self, problem: AttentionProblem, config: None, gpu: Gpu) -> list[Copy]:
        formats = {"k": problem.qk, "v": problem.pv}
        return [copy_of(name, f"quantised to {to}") for name, to in formats.items() if to]

    def bind(self, problem: AttentionProblem, config: None, gpu: Gpu) -> Launch[AttentionArgs]:
        run, spec = load(*self.builds(problem, config, gpu)).run, Sm90AttentionSpec.of(problem)

        def prepare(like: AttentionArgs) -> Launch[AttentionArgs]:
            prepare_inputs = self.prepare_inputs(like, gpu, spec.tile_kv, True)
            layout, has_counter = _layout(like, spec, gpu)
            allocate_counter = allocator([1], torch.int32, like.q.device) if has_counter else None
            is_plain, no_extras = not (prepare_inputs or problem.options), tvm_ffi.convert((0,) * 8)

            def launch(args: AttentionArgs) -> None:
                k, v, extras = args.k, args.v, no_extras
                if not is_plain:
                    k, v, *rest = prepare_inputs(args) if prepare_inputs else PreparedInputs(k, v)
                    extras = tuple(map(address, (*rest, *args.softmax[2:])))
                counter = allocate_counter and allocate_counter()
                ensure_context()
                run(
                    args.out,
                    args.q.data_ptr(),
                    k.data_ptr(),
                    v.data_ptr(),
                    address(counter),
                    extras,
                    layout,
                )

            return launch

        return LayoutLaunch(prepare)


def _layout(like: AttentionArgs, spec: Sm90AttentionSpec, gpu: Gpu) -> tuple[object, bool]:
    """The kernel's `AttentionLayout`, and whether its CTAs need a counter."""
    q, k, v, starts, softmax = like.q, like.k, like.v, like.cu_seqlens_q, like.softmax
    (batch, queries, heads, head_dim), (_, keys, kv_heads, v_dim) = q.shape, v.shape
    sequences = 1 if starts is None else len(starts) - 1
    step = spec.tile_queries
    tiles = queries // step + sequences if spec.packed else ceil_div(queries, step)
    total = tiles * batch * heads // spec.tile_heads
    clusters = min(total, gpu.sms // spec.cluster_size)
    shape = (
        batch,
        queries,
        keys,
        heads,
        kv_heads,
        head_dim,
        v_dim,
        padded_head_dim(head_dim),
        padded_head_dim(v_dim),
        sequences,
        keys // spec.tile_kv + sequences,
        tiles,
        heads_in_l2(q, k, sequences) // spec.tile_heads,
        int(like.causal),
        softmax.window or 0,
        clusters,
        like.scale,
        softmax.softcap or 0.0,
    )
    strides = map(tma_strides, (q, quantized_keys_like(k) if like.qk else k, v))
    return tvm_ffi.convert((*strides, shape)), total > STATIC_TILES * clusters
