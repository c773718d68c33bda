"""`cutegemm.nn.Linear`, and how to recognise the linear layers of a model."""

import warnings
from collections.abc import Callable, Mapping
from typing import cast

import torch
from torch import Tensor, float32
from torch.compiler import is_compiling
from torch.nn import Parameter

from cutegemm.core.compat import OPERAND_TYPES
from cutegemm.core.torch_private import guard_as_builtin, is_any_autocast_enabled
from cutegemm.dispatch.launch_cache import find_call
from cutegemm.formats.checkpoints import state_dict
from cutegemm.formats.descriptors import find_format
from cutegemm.formats.numeric import FLOATS
from cutegemm.formats.quantized import Matrix, Quantized
from cutegemm.nn import shared_input
from cutegemm.nn.offload import read_quantized_weights
from cutegemm.nn.parameters import Parameters, layer_tensors
from cutegemm.nn.weight import ATTRIBUTES, STORED, QuantizedWeight, resolve_activations
from cutegemm.ops.eager_linear import prepare_linear
from cutegemm.ops.eager_mm import Product
from cutegemm.ops.input_formats import activation_format
from cutegemm.ops.library import autocast
from cutegemm.ops.linear import linear
from cutegemm.ops.linear import op as linear_op
from cutegemm.ops.ordering import gather
from cutegemm.ops.quantize import check_symmetric, quantize
from cutegemm.ops.sharded import has_dtensor

SHARDED_IN_16_BITS = (
    "A quantised weight was dequantised to be sharded. To keep it quantised and whole on each "
    "rank, pass it to fully_shard in ignored_params."
)


def _stored_part(name: str) -> property:
    """The bits of one of the weight's scales, which can be read and assigned as a buffer can."""

    def read(layer: "Linear") -> Tensor | None:
        return getattr(layer.weight, "parts", {}).get(name)

    def assign(layer: "Linear", new: Tensor) -> None:
        old = read(layer)
        if old is None or (new.dtype, new.shape) != (old.dtype, old.shape):
            raise ValueError(
                f"{name} takes only bits with the dtype and shape of those that it has. To change "
                "the format, make a new layer with Linear.from_weight."
            )
        setattr(layer.weight, ATTRIBUTES[name], new)

    return property(read, assign)


@guard_as_builtin
class Linear(torch.nn.Linear):
    """A `torch.nn.Linear` that runs `cutegemm.linear`, and maps `[..., K]` to `[..., N]`.

    Args:
        in_features: K.
        out_features: N.
        bias: whether it has a bias.
        device: the device of its tensors.
        dtype: the dtype of the bias and of the weight. A quantised weight shows its values in it.
        format: the format to freeze the weight in. With None, the weight is a usual parameter.
        activations: the format to quantise each input to, as in `cutegemm.linear`.
        fp8_training: whether an unquantised weight trains in block-scaled FP8.

    Example:
        >>> layer = cutegemm.nn.Linear(512, 256, dtype=torch.bfloat16, format="nvfp4")
        >>> layer(torch.randn(16, 512, dtype=torch.bfloat16)).shape
        torch.Size([16, 256])
    """

    weight_scale, weight_scale_2, input_amax = map(_stored_part, state_dict.PARTS[1:4])
    weight_zero_point, weight_order = map(_stored_part, state_dict.PARTS[4:])
    # The class that `quantize_model` replaced, and that `dequantize_model` restores.
    plain_class: type[torch.nn.Module] = torch.nn.Linear

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True,
        device: torch.device | str | None = None, dtype: torch.dtype | None = None, *,
        format: str | None = None, activations: str | None = "auto", fp8_training: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(in_features, out_features, bias, device, dtype)
        self._parameters = self._parameters  # see `__setattr__`
        self.activations, self.fp8_training = activations, fp8_training
        self.hold(
            self.weight if format is None else convert(self.weight, format), self.weight.dtype
        )

    @classmethod
    def from_weight(
        cls, weight: Tensor | Quantized, bias: Tensor | None = None, *,
        activations: str | None = "auto", fp8_training: bool = False,
        dtype: torch.dtype | None = None,
    ) -> "Linear":  # fmt: skip
        """Makes a layer around an existing weight, which is copied only if it is not contiguous.

        Args:
            weight: `[N, K]`, a tensor or a `Quantized`.
            bias: `[N]`.
            activations: as in the constructor.
            fp8_training: as in the constructor.
            dtype: that of a quantised weight's values. The default is the bias's, or torch's.

        Example:
            >>> Linear.from_weight(cutegemm.quantize(torch.randn(256, 512), "fp8_block"))
            Linear(in_features=512, out_features=256, bias=False, format=fp8_block)
        """
        if len(weight.shape) != 2 or (isinstance(weight, Quantized) and weight.transposed):
            raise ValueError(f"weight has shape {list(weight.shape)}. Pass [N, K], with no .T.")
        self = cls(weight.shape[1], weight.shape[0], False, "meta", fp8_training=fp8_training)
        self.activations = activations
        self.hold(weight, dtype or getattr(bias, "dtype", None))
        self.bias = bias if bias is None else _as_parameter(bias)  # type: ignore[assignment]
        return self

    @property
    def operand(self) -> Tensor | Quantized:
        """The weight as `cutegemm.linear` takes it. A `Quantized` shares the weight's memory."""
        weight = self.weight
        return weight.whole() if type(weight) is QuantizedWeight else weight

    def forward(self, input: Tensor) -> Tensor:
        """It reads the weight's tensors on each call, so nothing outlives a change to one."""
        if (tensors := layer_tensors(self)) is None:
            return self._forward_unquantized(input)
        (label, declared, _, _, _), data, scale, aux, amax, order, bias = tensors
        if order is not None:
            input = gather(input, order)
        if is_any_autocast_enabled():
            input = autocast(input)
        out_dtype, activations = input.dtype, self.activations
        if out_dtype is float32:
            input = input.bfloat16()
        if not is_compiling():
            if (shared := shared_input.current.get()) and self in shared.layers:
                if (result := shared.linear(input, tensors, activations, out_dtype)) is not None:
                    return result
            values = input, data, amax, scale, None, aux, bias, None, None
            if call := find_call(_prepare, values, (label, declared, activations, out_dtype)):
                return call(*values)
        # Dynamo sees one op call, and so it has few attributes to guard.
        activations, is_row = resolve_activations(declared, activations), input.dim() == 1
        result = linear_op(
            input[None] if is_row else input, data, scale, aux, label, bias,
            activations, None, out_dtype, "fp32", False, None,
            amax if activations == declared else None,
        )  # fmt: skip
        return result[0] if is_row else result

    def _forward_unquantized(self, input: Tensor) -> Tensor:
        weight, out_dtype = self.weight, None
        if input.dtype != weight.dtype and not torch.is_autocast_enabled(input.device.type):
            input, out_dtype = input.to(weight.dtype), input.dtype
        return linear(input, weight, self.bias, fp8_training=self.fp8_training, out_dtype=out_dtype)

    def extra_repr(self) -> str:
        weight = self.operand
        suffix = f", format={weight.format}" if isinstance(weight, Quantized) else ""
        return super().extra_repr() + suffix

    def hold(self, weight: Tensor | Quantized, dtype: torch.dtype | None = None) -> None:
        """Makes this the layer's weight, once it is known to suit the layer's options."""
        operand = weight.whole() if type(weight) is QuantizedWeight else weight
        activation_format(operand, self.activations)  # raises unless they pair
        if isinstance(operand, Quantized) and (self.fp8_training or operand.scale is None):
            raise ValueError("A frozen weight needs a scaled format, and no fp8_training.")
        is_tensor = isinstance(weight, Tensor)
        self.weight = _as_parameter(weight) if is_tensor else QuantizedWeight(weight, dtype)  # type: ignore[arg-type, assignment]
        self._prepare_weight()

    def _prepare_weight(self) -> None:
        weight = self.weight
        if type(weight) is QuantizedWeight:
            if (new := weight.prepared(self.activations, weight.device)) is not weight:
                weight.data = new  # other layers may share it

    def __setattr__(self, name: str, value: object) -> None:
        if name == "weight" and isinstance(value, QuantizedWeight):
            value = value.requires_grad_(value.requires_grad)  # a parameter warns, and stays frozen
        elif name == "weight" and has_dtensor(value) and isinstance(self.operand, Quantized):
            warnings.warn(SHARDED_IN_16_BITS, stacklevel=1)
        elif name == "_hf_hook":
            read_quantized_weights(value, self)
        elif name == "_parameters":
            value = value if isinstance(value, Parameters) else Parameters(cast(dict, value))
            self._mirror = value.mirror
        super().__setattr__(name, value)  # type: ignore[arg-type]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Linear":
        """A quantised weight's tensors are moved as integer buffers would be."""
        weight = self._parameters.get("weight")
        if type(weight) is not QuantizedWeight:
            return super()._apply(fn, recurse)
        dtype = fn(torch.empty(0, dtype=weight.dtype, device=weight.device)).dtype
        with torch.no_grad():
            new = weight.map_parts(fn, dtype)
        if new.is_meta == weight.is_meta:
            weight.data = new
        else:  # torch makes a new parameter here too
            weight = QuantizedWeight(new)
        self._parameters["weight"] = None
        try:
            return super()._apply(fn, recurse)
        finally:
            self._parameters["weight"] = weight  # type: ignore[assignment]
            self._prepare_weight()

    def __getstate__(self) -> dict[str, object]:
        return {name: x for name, x in super().__getstate__().items() if name != "_mirror"}

    def __setstate__(self, state: dict[str, object]) -> None:
        """Release 71e3fea pickled a weight as notes and buffers, with no dtype."""
        notes, _ = state.pop("_notes", None), state.pop("_stored", None)
        super().__setstate__(state)
        self._parameters = self._parameters
        if notes:
            parts = {name: self._buffers.pop(name) for name in state_dict.PARTS[:4]}
            weight = state_dict.assemble(cast(state_dict.Notes, notes), parts)
            self.weight = QuantizedWeight(weight, getattr(self.bias, "dtype", torch.bfloat16))  # type: ignore[assignment]

    def _save_to_state_dict(
        self, destination: dict[str, Tensor], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        weight = self._parameters.get("weight")
        if type(weight) is QuantizedWeight:
            destination |= {prefix + k: x if keep_vars else x.data for k, x in weight.parts.items()}
            destination[prefix + state_dict.NOTES] = state_dict.as_tensor(STORED[weight.key].notes)
        elif isinstance(weight, QuantizedWeight):
            destination[prefix + "weight"] = weight.dequantize()

    def _load_from_state_dict(
        self, state: dict[str, Tensor], prefix: str, metadata: Mapping[str, object], *rest: object
    ) -> None:  # type: ignore[override]
        """A stored weight brings its own format. Its bytes are never read as another's."""
        if prefix + state_dict.NOTES in state:
            stored, keys = state_dict.decode(state, prefix)
            shape = self.out_features, self.in_features
            if stored.shape != shape:
                raise ValueError(f"{prefix}weight is {list(stored.shape)}, not {list(shape)}.")
            old, activations = self.weight, self.activations
            weight = QuantizedWeight(stored, old.dtype).prepared(activations, old.device)
            if type(old) is not QuantizedWeight or old.key != weight.key:
                self.hold(weight.map_parts(lambda x: torch.zeros_like(x, device=old.device)))
                if isinstance(old, QuantizedWeight):  # other layers may share it
                    old.data, self.weight = self.weight, old
            for key in keys:
                del state[key]
            state[prefix + "weight"] = weight
        elif isinstance(self.operand, Quantized):
            if any(prefix + name in state for name in state_dict.PARTS):
                raise ValueError(
                    f"{prefix}{state_dict.NOTES} is missing, so {prefix}weight is not one of ours. "
                    "Load it before quantising, or use quantize_model(model, weights=load(path))."
                )
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def _prepare(*arguments: object) -> Product:
    """`prepare_linear`, with options that are quicker to hash."""
    *values, label, declared, activations, out_dtype = cast(tuple, arguments)
    options = OPERAND_TYPES[label], declared, activations, (("out_dtype", out_dtype),)
    return cast(Callable[..., Product], prepare_linear)(*values, *options)


def convert(
    weight: Tensor, format: str, group_size: int | None = None, symmetric: bool = True
) -> Tensor | Quantized:
    """A weight in a scaled format, or in a plain float one."""
    kind = find_format(format, group_size, weight.shape[-1])
    check_symmetric(kind, symmetric)
    weight = weight.dequantize() if isinstance(weight, QuantizedWeight) else weight
    if kind.scale_dtypes:
        return quantize(weight, format, group_size=group_size, symmetric=symmetric)
    if kind.dtypes[0] not in FLOATS:
        raise ValueError(f"{format} has no scale, which a weight needs. Use {format}_row.")
    return weight.to(kind.dtypes[0])


def compute_dtype(x: Tensor, weight: Tensor | Quantized) -> torch.dtype:
    """A quantised weight takes 16-bit activations."""
    if isinstance(weight, Tensor):
        return weight.dtype
    return torch.bfloat16 if x.dtype == torch.float32 else x.dtype


def _as_parameter(x: Tensor) -> Parameter:
    is_one = isinstance(x, Parameter) and x.is_contiguous()
    return x if is_one else Parameter(x.detach().contiguous(), x.requires_grad)  # type: ignore[return-value]


def is_linear(module: torch.nn.Module) -> bool:
    """A subclass may do more than multiply, or have its weight read by its parent."""
    is_falcon = is_from_transformers(type(module), "FalconLinear")  # which only multiplies
    return type(module) in (torch.nn.Linear, Linear) or is_falcon or is_transposed(module)


def is_transposed(module: torch.nn.Module) -> bool:
    """GPT-2's `Conv1D` is a linear layer with a weight of `[K, N]`."""
    return is_conv1d(type(module))


def is_conv1d(kind: type) -> bool:
    return is_from_transformers(kind, "Conv1D")


def is_from_transformers(kind: type, name: str) -> bool:
    return kind.__name__ == name and kind.__module__.startswith("transformers.")


def weight_of(layer: torch.nn.Module) -> Matrix:
    """The weight of a linear layer, as `[N, K]`."""
    if isinstance(layer, Linear):
        return layer.operand
    weight = cast(Tensor, layer.weight)
    return weight.T if is_transposed(layer) else weight
