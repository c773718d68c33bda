"""`moe` with no gradients, as one prepared call: the sort, both products, and the sum."""

from collections.abc import Callable
from typing import NamedTuple, cast

import torch
from torch import Tensor

from cutegemm.core.checks import check_float, check_tensor, one_device
from cutegemm.core.gemm import GATES
from cutegemm.core.gpu import CPU
from cutegemm.core.moe import MoeSortArgs, MoeSumArgs
from cutegemm.core.records import record
from cutegemm.core.torch_private import allocator
from cutegemm.dispatch.choice import KernelOption, as_forced, choose
from cutegemm.dispatch.launch import gpu_for, lazy_launch
from cutegemm.dispatch.launch_cache import lazy_step
from cutegemm.dispatch.registry import KERNELS
from cutegemm.formats.descriptors import FORMATS, RAW, Format
from cutegemm.formats.numeric import dtype_name
from cutegemm.formats.operand import Operand
from cutegemm.ops.gemm.calls import Result
from cutegemm.ops.gemm.dequantize import values_of
from cutegemm.ops.gemm.fp8_training import check_recipe
from cutegemm.ops.gemm.grouped import GroupedProduct, check_grouped, prepare_grouped
from cutegemm.ops.quantize import QUANTIZE, Quantize
from cutegemm.stages import Activation, Bias, Gate, QuantizeInput, QuantizeOutput, SumOfPairs
from cutegemm.stages.quantize import OUT_FORMATS, bounded, format_beside

MAX_UNSORTED = 32


@record
class Moe(NamedTuple):
    x: Tensor
    ids: Tensor
    weights: Tensor
    gate_up: Operand  # [E, 2I, H]
    down: Operand  # [E, H, I]
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    activation: str
    interleaved: bool  # the gate's rows alternate with those of "up"
    activations: str | None
    kernel: KernelOption = None
    fp8_training: bool | str = False

    def stage(self) -> Gate | Activation:
        """What follows the first product."""
        if self.activation in GATES:
            return Gate(self.activation, self.interleaved)
        return Activation(self.activation)

    @property
    def first_kernel(self) -> str | None:
        """A forced config is that of the second product."""
        name, config = as_forced(self.kernel)
        return None if config else name


def prepare_moe(like: Moe) -> Callable[[Moe], Tensor]:
    x, experts, pairs, device = like.x, like.gate_up.shape[0], like.ids.numel(), like.x.device
    allocate = allocator(x.shape, x.dtype, device)
    first_format, second_format = (_input_format(like, w) for w in (like.gate_up, like.down))
    if not x.numel():
        return lambda inputs: allocate()
    # While few pairs share an expert, a sort would cost more than the second read that it saves.
    is_sorted = pairs > min(experts // 4, MAX_UNSORTED)
    id_dtype = None if is_sorted else dtype_name(like.ids.dtype)
    after: tuple = (like.stage(),)
    if fuses := _is_out_format(second_format, device):
        after += (QuantizeOutput(cast(Format, second_format).name),)
    first_options = None if fuses else x.dtype, like.first_kernel, like.ids.shape[1], id_dtype
    first_product = _product(first_format, device, *first_options)
    second_options = x.dtype, like.kernel, 0 if is_sorted else 1, id_dtype
    second_product = _product(None if fuses else second_format, device, *second_options)
    indices = [allocator([size], torch.int32, device) for size in (experts, pairs, pairs)]
    sort, add_up, may_sum = lazy_launch(), lazy_launch(), not is_sorted and pairs > len(x)

    def call(inputs: Moe) -> Tensor:
        x, ids, weights, gate_up, down, gate_up_bias, down_bias = inputs[:7]
        ids, weights = ids.contiguous(), weights.contiguous()
        offsets, tokens, rows = (each() for each in indices) if is_sorted else (ids, None, None)
        if is_sorted:
            sort(MoeSortArgs(offsets, cast(Tensor, tokens), cast(Tensor, rows), ids))
        x, gate_up = calibrated(x.contiguous(), gate_up, inputs.activations)
        hidden = first_product(x, gate_up, gate_up_bias, after, offsets, tokens)
        hidden, down = calibrated(hidden, down, inputs.activations)
        last = (SumOfPairs(weights),) if may_sum else ()
        results = second_product(hidden, down, down_bias, last, offsets, None)
        if may_sum and results.shape[0] < pairs:
            return results
        add_up(MoeSumArgs(out := allocate(), results, rows, ids, weights, experts))
        return out

    return call


def _product(
    format: Format | None,
    device: torch.device,
    out_dtype: torch.dtype | None,
    kernel: KernelOption,
    top_k: int,
    id_dtype: str | None,
) -> Callable[..., Tensor]:
    """A grouped product with weights of `[E, N, K]`, whose input is quantised to `format`."""
    only_rounds = format is not None and _lacks_mma(format, device)
    before = (QuantizeInput(format.name),) if format and not only_rounds else ()
    run = lazy_step(_prepare)

    def product(
        x: Tensor | Operand,
        weight: Operand,
        bias: Tensor | None,
        after: tuple,
        offsets: Tensor,
        tokens: Tensor | None,
    ) -> Tensor:
        if only_rounds:
            x = rounded(cast(Tensor, x), cast(Format, format), torch.bfloat16, weight)
        a = x if type(x) is Operand else Operand(RAW, cast(Tensor, x))
        stages = after if bias is None else (Bias(bias), *after)
        options = None, out_dtype, kernel, tokens, top_k, id_dtype
        return cast(Tensor, run(GroupedProduct(a, weight.T, offsets, before, stages, *options)))

    return product


def _prepare(like: GroupedProduct) -> Callable[[GroupedProduct], Result]:
    """It leaves out a last stage of `SumOfPairs`, unless the best kernel without it can do it."""
    if not (like.after and type(like.after[-1]) is SumOfPairs):
        return prepare_grouped(like)
    gpu, bare = gpu_for(like.a.data.device), like._replace(after=like.after[:-1])
    if gpu != CPU and as_forced(like.kernel).config is None:
        kernel = KERNELS[choose(check_grouped(bare).problem, gpu, like.kernel).kernel]
        if not (kernel.is_fallback or kernel.refusal(check_grouped(like).problem, gpu)):
            return prepare_grouped(like)
    run = prepare_grouped(bare)
    return lambda product: run(product._replace(after=product.after[:-1]))


def calibrated(x: Tensor, weight: Operand, activations: str | None) -> tuple[Tensor, Operand]:
    """A token is quantised once for all its experts, so the widest of their ranges serves."""
    if weight.input_amax is None:
        return x, weight
    stage, weight = QuantizeInput(activations), weight.typed()
    if stage.is_bounded(weight):
        return bounded(x, weight)
    if stage.is_calibrated(weight):
        return x, weight._replace(input_amax=cast(Tensor, weight.input_amax).amax())
    return x, weight._replace(input_amax=None)


def quantized(x: Tensor, format: Format, weight: Operand) -> Operand:
    """The weight comes from `calibrated`."""
    return QUANTIZE.run(Quantize.to(x, format)._replace(amax=weight.input_amax))


def rounded(x: Tensor, format: Format, dtype: torch.dtype, weight: Operand) -> Tensor:
    return values_of(quantized(x, format, weight), dtype)


def _lacks_mma(format: Format, device: torch.device) -> bool:
    return format.microscaled and not gpu_for(device).has_scaled_mma


def _is_out_format(format: Format | None, device: torch.device) -> bool:
    if format is None or _lacks_mma(format, device):
        return False
    return format.name in OUT_FORMATS and format is FORMATS[format.name]


def _input_format(inputs: Moe, weight: Operand) -> Format | None:
    format = QuantizeInput(inputs.activations).format_for(weight, gpu_for(inputs.x.device))
    return format if format and sortable_format(weight, format.name) else None


def sortable_format(weight: Operand, name: str | None) -> Format | None:
    if name is None:
        return None
    format = format_beside(weight.format, name)
    if format.rows > 1 or (format.group and weight.order is not None):
        raise ValueError(f'moe cannot sort activations in {format.name} here. Pass "fp8_row".')
    return format


def check_moe(inputs: Moe) -> None:
    check_recipe(inputs.fp8_training)
    has_halves = inputs.activation in GATES
    x, ids, weights, gate_up, down, *biases = inputs[:7]
    check_float("x", x, {"T": None, "H": None})
    for name, weight in (("gate_up", gate_up), ("down", down)):
        if not isinstance(data := weight.data, Tensor):
            raise TypeError(f"{name} must be a tensor or Quantized, not {type(data).__name__}.")
        if not (weight.is_quantized or inputs.fp8_training) and data.dtype != x.dtype:
            raise TypeError(f"x is {x.dtype}, but {name} is {data.dtype}. Convert one of them.")
        QuantizeInput(inputs.activations).name_for(weight)
    (tokens, hidden), shape = x.shape, list(gate_up.shown_shape)
    if len(shape) != 3 or shape[2] != hidden or not shape[0] or (has_halves and shape[1] % 2):
        raise ValueError(f"gate_up has shape {shape}, but must be [E, 2I, H={hidden}].")
    experts, inner = shape[0], shape[1] // 2 if has_halves else shape[1]
    if not inputs.activation:  # a model's own function decides how wide the second product is
        inner = down.shown_shape[-1]
    if list(down.shown_shape) != [experts, hidden, inner]:
        wanted = f"[E={experts}, H={hidden}, I={inner}]"
        given = f"down has shape {list(down.shown_shape)}"
        raise ValueError(f"{given}, but must be {wanted} for this gate_up and activation.")
    check_tensor("expert_ids", ids, "T, k", (torch.int32, torch.int64))
    if ids.shape[0] != tokens or ids.shape[1] == 0:
        raise ValueError(f"expert_ids has shape {list(ids.shape)}, but must be [T={tokens}, k].")
    check_float("expert_weights", weights, {"T": tokens, "k": ids.shape[1]})
    if biases[0] is not None:
        check_float("gate_up_bias", biases[0], {"E": experts, "2I": shape[1]})
    if biases[1] is not None:
        check_float("down_bias", biases[1], {"E": experts, "H": hidden})
    one_device(
        x=x,
        gate_up=gate_up.data,
        down=down.data,
        expert_ids=ids,
        expert_weights=weights,
        gate_up_bias=biases[0],
        down_bias=biases[1],
    )
