"""`cutegemm.nn.Linear`, and how to recognise the linear layers of a model."""

from collections.abc import Callable
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling

from cutegemm.core.compat import OPERAND_TYPES, OperandType
from cutegemm.core.torch_private import is_any_autocast_enabled
from cutegemm.dispatch.launch_cache import find_call
from cutegemm.formats.checkpoints import state_dict
from cutegemm.formats.descriptors import find_format
from cutegemm.formats.numeric import FLOATS
from cutegemm.formats.quantized import Matrix, Quantized
from cutegemm.ops.eager_linear import activation_format, prepare_linear
from cutegemm.ops.eager_mm import Product
from cutegemm.ops.library import autocast
from cutegemm.ops.linear import linear
from cutegemm.ops.linear import op as linear_op
from cutegemm.ops.quantize import quantize


class Stored(NamedTuple):
    """What a call needs to know of a quantised weight, beside its buffers."""

    label: str
    declared: str | None  # the format of the activations, if a checkpoint named one
    buffers: tuple[str, ...]  # those of `state_dict.PARTS` that it has

    @staticmethod
    def register(notes: state_dict.Notes) -> str:
        """Returns the key of its entry in `_STORED`."""
        data, scale = (getattr(torch, notes["dtypes"][x]) for x in ("weight", "weight_scale"))
        format = find_format(notes["format"], notes["group_size"])
        kind = OperandType(data, scale, format, notes["layout"] != "linear")
        stored = Stored(kind.label, notes["activations"], tuple(notes["dtypes"]))
        _STORED[str(stored)] = stored
        return str(stored)


# A layer holds only a key. Dynamo then guards one string for each layer, and each entry once.
_STORED: dict[str, Stored] = {}


class Linear(torch.nn.Linear):
    """A `torch.nn.Linear` that runs `cutegemm.linear`, and maps `[..., K]` to `[..., N]`.

    Args:
        in_features: K.
        out_features: N.
        bias: whether it has a bias.
        device: the device of its tensors.
        dtype: the dtype of the bias, and of a weight that is not quantised.
        format: the format to freeze the weight in. With None, the weight is a usual parameter.
        activations: the format to quantise each input to, as in `cutegemm.linear`.
        fp8_training: whether an unquantised weight trains in block-scaled FP8.

    Example:
        >>> layer = cutegemm.nn.Linear(512, 256, dtype=torch.bfloat16, format="nvfp4")
        >>> layer(torch.randn(16, 512, dtype=torch.bfloat16)).shape
        torch.Size([16, 256])
    """

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True,
        device: torch.device | str | None = None, dtype: torch.dtype | None = None, *,
        format: str | None = None, activations: str | None = "auto", fp8_training: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(in_features, out_features, bias, device, dtype)
        self.activations, self.fp8_training = activations, fp8_training
        self._notes: state_dict.Notes | None = None
        self._stored: str | None = None
        self._hold(self.weight if format is None else convert(self.weight, format))

    @classmethod
    def from_weight(
        cls, weight: Tensor | Quantized, bias: Tensor | None = None, *,
        activations: str | None = "auto", fp8_training: bool = False,
    ) -> "Linear":  # fmt: skip
        """Makes a layer around an existing weight, which is copied only if it is not contiguous.

        Args:
            weight: `[N, K]`, a tensor or a `Quantized`.
            bias: `[N]`.
            activations: as in the constructor.
            fp8_training: as in the constructor.

        Example:
            >>> Linear.from_weight(cutegemm.quantize(torch.randn(256, 512), "fp8_block"))
            Linear(in_features=512, out_features=256, bias=False, format=fp8_block)
        """
        if len(weight.shape) != 2 or (isinstance(weight, Quantized) and weight.transposed):
            raise ValueError(f"weight has shape {list(weight.shape)}. Pass [N, K], with no .T.")
        self = cls(weight.shape[1], weight.shape[0], False, "meta", fp8_training=fp8_training)
        self.activations = activations
        self._hold(weight)
        self.bias = bias if bias is None else _as_parameter(bias)  # type: ignore[assignment]
        return self

    @property
    def operand(self) -> Tensor | Quantized:
        """The weight as `cutegemm.linear` takes it. A `Quantized` is a view of the buffers."""
        if self._notes is None:
            return self.weight
        return state_dict.assemble(self._notes, self._buffers)

    def forward(self, input: Tensor) -> Tensor:
        """A quantised layer passes its buffers as they are, so nothing outlives a change to one."""
        stored = self._stored
        if stored is None:
            return self._forward_unquantized(input)
        if is_any_autocast_enabled():
            input = autocast(input)
        out_dtype, buffers, (label, declared, names) = input.dtype, self._buffers, _STORED[stored]
        if out_dtype is torch.float32:
            input = input.bfloat16()
        data, scale, activations = buffers["weight"], buffers["weight_scale"], self.activations
        global_scale = buffers["weight_scale_2"] if "weight_scale_2" in names else None
        amax = buffers["input_amax"] if "input_amax" in names else None
        if not is_compiling():
            parameters = self._parameters  # torch's `__getattr__` is slow
            bias = parameters["bias"] if "bias" in parameters else self.bias  # noqa: SIM401
            values = input, data, amax, scale, None, global_scale, bias, None
            if call := find_call(_prepare, values, (label, declared, activations, out_dtype)):
                return call(*values)
        # Dynamo sees one op call, and so it has few attributes to guard.
        activations = declared if declared and activations == "auto" else activations
        is_row = input.dim() == 1
        result = linear_op(
            input[None] if is_row else input, data, scale, global_scale, label, self.bias,
            activations, None, out_dtype, "fp32", False, None,
            amax if activations == declared else None,
        )  # fmt: skip
        return result[0] if is_row else result

    def _forward_unquantized(self, input: Tensor) -> Tensor:
        weight, out_dtype = self.weight, None
        if input.dtype != weight.dtype and not torch.is_autocast_enabled(input.device.type):
            input, out_dtype = input.to(weight.dtype), input.dtype
        return linear(
            input, weight, self.bias, activations=self.activations,
            fp8_training=self.fp8_training, out_dtype=out_dtype,
        )  # fmt: skip

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", format={self._notes['format']}" if self._notes else "")

    def _hold(self, weight: Tensor | Quantized) -> None:
        activation_format(weight, self.activations)  # raises unless they pair
        if isinstance(weight, Tensor):
            self.weight = _as_parameter(weight)
            return
        if self.fp8_training or weight.scale is None:
            raise ValueError("A frozen weight needs a scaled format, and no fp8_training.")
        self._notes, tensors = state_dict.encode(weight)
        self._parameters.pop("weight", None)
        self._stored = Stored.register(self._notes)
        for name in state_dict.PARTS:
            self.register_buffer(name, tensors.get(name))

    def __setstate__(self, state: dict[str, object]) -> None:
        """A pickle holds the notes alone, so what is derived from them is free to change."""
        super().__setstate__(state)
        self._stored = self._notes and Stored.register(self._notes)

    def __getstate__(self) -> dict[str, object]:
        return {**super().__getstate__(), "_stored": None}

    def _save_to_state_dict(
        self, destination: dict[str, Tensor], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._notes:
            destination[prefix + state_dict.NOTES] = state_dict.as_tensor(self._notes)

    def _load_from_state_dict(
        self, state: dict[str, Tensor], prefix: str, metadata: object, *rest: object
    ) -> None:  # type: ignore[override]
        """A stored weight brings its own format. Its bytes are never read as another's."""
        if prefix + state_dict.NOTES in state:
            weight, _ = state_dict.decode(state, prefix)
            shape = self.out_features, self.in_features
            if weight.shape != shape:
                raise ValueError(f"{prefix}weight is {list(weight.shape)}, not {list(shape)}.")
            if state_dict.encode(weight)[0] != self._notes:
                empty = weight.parts.copied(
                    lambda x: torch.empty_like(x, device=self.weight.device)
                )
                inputs = weight.to(self.weight.device).inputs
                self._hold(Quantized.wrap(empty, False, inputs))
            del state[prefix + state_dict.NOTES]
        elif self._notes and any(prefix + name in state for name in state_dict.PARTS):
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


def convert(weight: Tensor, format: str) -> Tensor | Quantized:
    """A weight in a scaled format, or in a plain float one."""
    kind = find_format(format)
    if kind.scale_dtypes:
        return quantize(weight, format)
    if kind.dtypes[0] not in FLOATS:
        raise ValueError(f"{format} has no scale, which a weight needs. Use {format}_row.")
    return weight.to(kind.dtypes[0])


def compute_dtype(x: Tensor, weight: Tensor | Quantized) -> torch.dtype:
    """A quantised weight takes 16-bit activations."""
    if isinstance(weight, Tensor):
        return weight.dtype
    return torch.bfloat16 if x.dtype == torch.float32 else x.dtype


def _as_parameter(x: Tensor) -> torch.nn.Parameter:
    is_one = isinstance(x, torch.nn.Parameter) and x.is_contiguous()
    return x if is_one else torch.nn.Parameter(x.detach().contiguous(), x.requires_grad)  # type: ignore[return-value]


def is_linear(module: torch.nn.Module) -> bool:
    """A subclass may do more than multiply, or have its weight read by its parent."""
    return type(module) in (torch.nn.Linear, Linear) or is_transposed(module)


def is_transposed(module: torch.nn.Module) -> bool:
    """GPT-2's `Conv1D` is a linear layer with a weight of `[K, N]`."""
    kind = type(module)
    return kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")


def weight_of(layer: torch.nn.Module) -> Matrix:
    """The weight of a linear layer, as `[N, K]`."""
    if isinstance(layer, Linear):
        return layer.operand
    weight = cast(Tensor, layer.weight)
    return weight.T if is_transposed(layer) else weight
