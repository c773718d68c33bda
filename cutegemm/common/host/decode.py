"""The decode kernel as dispatch sees it. It needs only `mma.sync`, so each back end has one."""

from dataclasses import dataclass

import torch

from cutegemm.common.host.launch import address
from cutegemm.common.host.memory_bound import (
    CuteQuantize,
    QuantizeSpec,
    append_layout,
    cache_strides,
    scale_arguments,
)
from cutegemm.common.host.rotary import rotary_addresses, rotary_layout
from cutegemm.core.attention import MAX_SPLITS, AppendKvArgs, DecodeArgs, DecodeProblem, fills_gpu
from cutegemm.core.build import Build
from cutegemm.core.gpu import Gpu
from cutegemm.core.kernel import Kernel, Launch, LayoutLaunch
from cutegemm.core.rotary import RotaryKind
from cutegemm.core.torch_private import allocator
from cutegemm.formats.numeric import ceil_div, itemsize
from cutegemm.jit.cache import load
from cutegemm.jit.ffi import tvm_ffi

HEAD_DIMS, V_DIMS = (64, 128, 192, 256), (64, 128, 256)
BLOCK_KEYS = 16  # the keys that a warp takes in one iteration
BLOCK_QUERIES = 8  # of one KV head, in one CTA
MAX_QUERIES = 64  # with more, Triton's wider tiles read the keys fewer times
SEQUENCES_PER_THREAD = 4  # in the plan; a larger batch is not split
WARP_SPLITS, MAX_COMBINE_WARPS = 8, MAX_SPLITS // 8
MAX_COMBINE_BATCH = 16  # a larger one has few splits, and no second kernel to combine them
BYTES_IN_FLIGHT = 64 * 1024  # on one SM; memory is slower with more, and with fewer
FP8_CACHES = "float8_e4m3fn", "float8_e5m2"


@dataclass(frozen=True)
class DecodeConfig:
    ctas_per_sm: int

    def __str__(self) -> str:
        return f"ctas_per_sm={self.ctas_per_sm}"


@dataclass(frozen=True)
class DecodeSpec:
    dtype: str
    cache_dtype: str
    head_dim: int
    v_dim: int
    window: bool
    softcap: bool
    sinks_dtype: str | None
    ctas_per_sm: int
    pdl: bool
    key_mask: bool
    appends: bool
    rotary: RotaryKind | None
    quantizer: QuantizeSpec | None

    @property
    def is_fp8(self) -> bool:
        return self.cache_dtype in FP8_CACHES

    @property
    def itemsize(self) -> int:
        return itemsize(self.cache_dtype)

    @property
    def warps(self) -> int:
        block_bytes = BLOCK_KEYS * (self.head_dim + self.v_dim) * self.itemsize
        return min(BYTES_IN_FLIGHT // block_bytes, 16) // self.ctas_per_sm

    @property
    def channel_pairs(self) -> int:
        """In a lane's accumulators."""
        return self.v_dim // 16

    @property
    def channel_parts(self) -> int:
        """A warp combines 128 channels of the splits."""
        return ceil_div(self.v_dim, 128)

    @property
    def split_floats(self) -> int:
        """In the workspace, for one line of one split."""
        return self.v_dim + 4

    @property
    def v_vector_bytes(self) -> int:
        """A lane loads an eighth of a row of V."""
        return min(self.v_dim * self.itemsize // 8, 16)


@dataclass(frozen=True)
class CuteDecode(Kernel[DecodeProblem, DecodeConfig, DecodeArgs]):
    name: str
    native_on: tuple[str, ...]

    problem_type = DecodeProblem

    def refusal(self, problem: DecodeProblem, gpu: Gpu) -> str | None:
        page_size = problem.page_size
        if gpu.arch not in self.native_on:
            return f"it needs an {' or '.join(self.native_on)} GPU, not {gpu.arch}"
        if problem.cache_dtype in FP8_CACHES and not gpu.has_fp8:
            return f"{gpu.arch} has no instruction that converts FP8"
        if problem.head_dim not in HEAD_DIMS or (problem.v_dim or problem.head_dim) not in V_DIMS:
            return f"it needs a head size among {HEAD_DIMS} for k, and among {V_DIMS} for v"
        if problem.queries > MAX_QUERIES:
            return f"it takes at most {MAX_QUERIES} queries for each KV head"
        if page_size and (page_size < BLOCK_KEYS or page_size.bit_count() != 1):
            return f"it needs a page size that is a power of two, and at least {BLOCK_KEYS}"
        if "fnuz" in problem.cache_dtype or not problem.fp32_scales_only:
            return "it takes no fnuz cache, no shift, and only FP32 scales"
        if not problem.aligned:
            return "it needs every row of q and the cache to start on 16 bytes"
        return None

    def candidates(self, problem: DecodeProblem, gpu: Gpu) -> list[DecodeConfig]:
        """Half-size CTAs come first where whole ones would leave a tenth of the SMs idle."""
        order = (1, 2) if fills_gpu(problem.batch * _ctas_in_slot(problem), gpu.sms) else (2, 1)
        return [DecodeConfig(count) for count in order]

    def fused(self, problem: DecodeProblem, config: DecodeConfig, gpu: Gpu) -> DecodeProblem:
        """The CTA that ends with whole groups of the result can quantise them."""
        quantizer, ends_alone = problem.quantizer, problem.batch > MAX_COMBINE_BATCH
        if quantizer and problem.has_whole_groups and ends_alone:
            if not CuteQuantize(self.name, self.native_on).refusal(quantizer, gpu):
                return problem
        return problem.unquantized()

    def family(self, problem: DecodeProblem, config: DecodeConfig) -> str:
        features = {
            "key_mask": "key_mask" in problem.options,
            "appending": problem.appends,
            "rotary": problem.rotary,
            "quantising": problem.quantizer,
            "large batch": problem.batch > MAX_COMBINE_BATCH,
        }
        words = self.name, problem.dtype, f"{problem.cache_dtype} cache", f"D={problem.head_dim}"
        return ", ".join([*words, *(word for word, x in features.items() if x)])

    def spec(self, problem: DecodeProblem, config: DecodeConfig, gpu: Gpu) -> DecodeSpec:
        return DecodeSpec(
            problem.dtype,
            problem.cache_dtype,
            problem.head_dim,
            problem.v_dim or problem.head_dim,
            "window" in problem.options,
            "softcap" in problem.options,
            problem.sinks_dtype,
            config.ctas_per_sm,
            gpu.has_pdl,
            "key_mask" in problem.options,
            problem.appends,
            problem.rotary,
            QuantizeSpec.of(problem.quantizer, gpu) if problem.quantizer else None,
        )

    def builds(self, problem: DecodeProblem, config: DecodeConfig, gpu: Gpu) -> list[Build]:
        return [
            Build(
                self.name,
                "cutegemm.common.kernels.decode.kernel",
                self.spec(problem, config, gpu),
                gpu.target,
            )
        ]

    def bind(self, problem: DecodeProblem, config: DecodeConfig, gpu: Gpu) -> Launch[DecodeArgs]:
        run, spec = load(*self.builds(problem, config, gpu)).run, self.spec(problem, config, gpu)
        shares = gpu.sms * config.ctas_per_sm // _ctas_in_slot(problem)
        batch, page_bits = problem.batch, (problem.page_size or 2**31).bit_length() - 1
        has_combine_kernel = batch <= MAX_COMBINE_BATCH and not problem.quantizer

        def prepare(like: DecodeArgs) -> Launch[DecodeArgs]:
            (_, positions, heads, _), table = like.q.shape, like.block_table
            capacity, group = like.k.capacity(table), heads // problem.kv_heads
            window = like.softmax.window or 0
            seen = min(capacity, window + positions) if window else capacity
            slots = _slots(spec, batch, shares, seen)
            even_splits = min(slots // batch, MAX_SPLITS) if slots <= shares else 1
            combine_ctas = batch * positions * heads * spec.channel_parts
            spare = min(5 * gpu.sms // (2 * combine_ctas), 4)  # these fit beside the first kernel
            combine_warps = max(ceil_div(even_splits, WARP_SPLITS), spare)
            shape = (
                batch,
                positions,
                problem.kv_heads,
                group,
                ceil_div(2**16, group),
                ceil_div(problem.queries, BLOCK_QUERIES),
                len(like.k.data),
                page_bits,
                capacity,
                window,
                slots,
                shares,
                max((seen * slots).bit_length() - 30, 0),
                even_splits,
                combine_warps if even_splits > 1 and has_combine_kernel else 0,
            )
            # The kernel reads rotated queries from a workspace, once it has written them there.
            q = like.q.new_empty(like.q.shape, device="meta") if spec.rotary else like.q
            allocate_q = allocator(q.shape, q.dtype, like.q.device) if spec.rotary else None
            strides = q.stride()[:3], *cache_strides(like.k), *cache_strides(like.v)
            table_stride, softcap = 0 if table is None else table.stride(0), like.softmax.softcap
            rest = table_stride, softcap or 0.0, shape, _new_layout(like)
            layout = tvm_ffi.convert((*strides, *rest))
            nothing_new = tvm_ffi.convert((0, 0, 0, 1.0, 1.0, rotary_addresses(None)))
            size = 4 * (batch + 1) + slots * positions * heads * spec.split_floats
            allocate = allocator([size], torch.float32, like.q.device) if slots > batch else None

            def launch(args: DecodeArgs) -> None:
                out, q, k, v, lengths, table, scale, softmax, new, quantized = args
                _, _, sinks, key_mask, lse = softmax
                (k_scales, k_scale), (v_scales, v_scale) = scale_arguments(k), scale_arguments(v)
                workspace, addresses = allocate and allocate(), nothing_new
                if new:
                    inputs = q.data_ptr(), new.k.data_ptr(), new.v.data_ptr()
                    addresses = *inputs, k_scale, v_scale, rotary_addresses(new.rotary)
                    q = allocate_q() if allocate_q else q
                run(
                    out,
                    address(lse),
                    address(workspace),
                    quantized.data.data_ptr() if quantized else 0,
                    address(quantized.scale) if quantized else 0,  # type: ignore[arg-type]
                    q.data_ptr(),
                    k.data.data_ptr(),
                    k_scales,
                    v.data.data_ptr(),
                    v_scales,
                    lengths.data_ptr(),
                    address(table),
                    address(sinks),
                    address(key_mask),
                    scale * k_scale,
                    v_scale,
                    addresses,
                    layout,
                )

            return launch

        return LayoutLaunch(prepare)


def _new_layout(like: DecodeArgs) -> tuple[object, ...]:
    """The fields of the kernel's `NewLayout`. With nothing to append, any values will do."""
    new_k, new_v, rotary = like.new or (like.q, like.q, None)
    append = AppendKvArgs(new_k, new_v, like.k, like.v, like.lengths, like.block_table)
    return like.q.stride()[:3], append_layout(append), rotary_layout(rotary, like.q.shape[3])


def _ctas_in_slot(problem: DecodeProblem) -> int:
    return problem.kv_heads * ceil_div(problem.queries, BLOCK_QUERIES)


def _slots(spec: DecodeSpec, batch: int, shares: int, keys: int) -> int:
    """A small batch fills one wave. A larger one has further slots, for its long sequences."""
    most_splits = min(keys // (spec.warps * BLOCK_KEYS), MAX_SPLITS)
    if shares < 2 or most_splits < 2 or batch > 32 * spec.warps * SEQUENCES_PER_THREAD:
        return batch
    return min(shares if 2 * batch <= shares else batch + min(shares, batch), batch * most_splits)
