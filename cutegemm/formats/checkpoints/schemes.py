"""What the tensors beside a weight mean, in each convention. docs/checkpoints.md lists them."""

import re

import torch
from torch import Tensor

from cutegemm.formats.checkpoints import integers
from cutegemm.formats.checkpoints.config import Config
from cutegemm.formats.checkpoints.layer import Layer
from cutegemm.formats.descriptors import FORMATS
from cutegemm.formats.numeric import E4M3, E8M0, FP4, FP8, dtype_name, largest
from cutegemm.formats.quantized import Inputs, Quantized

NVFP4_RANGE = largest(FP4) * largest(E4M3)
# Beside `weight`, the names that make it a quantised one. Any that are left over are refused.
MARKS: tuple[str, ...] = "weight_", "input_scale", "input_global_scale", "input_zero_point"
MARKS += "pre_quant_scale", "qweight", "qzeros", "g_idx", "SCB", "output_scale", "output_zero_point"
MARKS += "activation_scale", "qscale_"
# The names that the readers know, for a loader that must declare them beforehand.
PARTS = (
    "weight", "weight_packed", "weight_shape", "weight_scale", "weight_scale_inv", "weight_scale_2",
    "weight_global_scale", "weight_zero_point", "weight_g_idx", "input_scale", "input_global_scale",
    "input_zero_point", "pre_quant_scale", "qweight", "qzeros", "scales", "g_idx",
)  # fmt: skip
INNOCENT = "weight_g", "weight_v", "weight_u", "weight_orig", "weight_ih", "weight_hh"


# The layers that vLLM and SGLang join into one.
JOINED = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("q", "k", "v"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("wi_0", "wi_1"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)


def joined_with(layer_name: str) -> str | None:
    """One name for all the layers that a server joins with this one, or None if it joins none."""
    parent, _, leaf = layer_name.removesuffix(".base_layer").rpartition(".")
    return next((f"{parent}.{names[0]}" for names in JOINED if leaf in names), None)


def is_mark(name: str) -> bool:
    return name.startswith(MARKS) and name.split("_l")[0] not in INNOCENT


def is_part(name: str) -> bool:
    """Whether a tensor of this name belongs to the quantised weight of its module."""
    return name in ("weight", "scales", "B", "s") or is_mark(name)


def is_marlin(tensors: dict[str, Tensor]) -> bool:
    return {"B", "s"} <= tensors.keys() and tensors["B"].dtype == torch.int32


def is_spare(name: str, x: Tensor | Quantized) -> bool:
    """Whether a model that has no place for this tensor loses nothing without it.

    Our models' KV caches are not quantised, and GPTQ gives a bias of zeros to layers that had none.
    """
    if name.endswith(".bias") and isinstance(x, Tensor):
        return not x.any()
    return bool(re.search(r"(^|\.)(q|k|v|kv|prob)_(scale|zero_point)$", name))


def is_narrow(x: Tensor) -> bool:
    return x.dtype in (*FP8, FP4, torch.int8, torch.uint8)


def is_code(x: Tensor) -> bool:
    """Whether it would be wrong to convert this tensor to the values of a float parameter."""
    return x.itemsize == 1 or not (x.is_floating_point() or x.is_complex())


class Reader(Layer):
    """Finds the convention that a module's tensors follow."""

    def weight(self, config: Config) -> Quantized:
        names = self.tensors.keys()
        if "SCB" in names:
            raise self.error("SCB", "is from bitsandbytes, which is not read")
        data_name = "weight_packed" if "weight_packed" in names else "weight"
        declared = config.group_of(self.prefix, "int").get("weights", {})
        has_groups = declared.get("num_bits") in (4, 8) and (declared.get("group_size") or 0) > 0
        if "qweight" in names or is_marlin(self.tensors):
            weight = integers.read_qweight(self, config.scheme)
        elif self.peek(data_name).dtype in (torch.uint8, FP4):
            weight = self._four_bit(data_name)
        elif data_name != "weight" or (has_groups and self.peek("weight").dtype == torch.int8):
            weight = integers.read_compressed(self, declared)
        elif self._is_fp4_as_int8():
            self.tensors["weight"] = self.take("weight").view(FP4)
            self.tensors["weight_scale"] = self.take("weight_scale_inv")
            weight = self._micro("weight", "mxfp4")
        else:
            weight = self._eight_bit(config)
        if weight.parts.format.takes_fp8 and (inputs := config.fp8_inputs(self.prefix, weight)):
            is_static = inputs.get("dynamic") is False
            amax = self.number("input_scale") * largest(E4M3) if is_static else None
            weight.inputs = Inputs("fp8_tensor" if is_static else "fp8_row", amax)
        for name in ("weight_zero_point", "input_zero_point"):
            if name in names and self.take(name).float().any():
                raise self.error(name, "is not zero, and asymmetric quantisation is not read")
        if "weight_shape" in names and self.take("weight_shape").tolist() != list(weight.shape):
            raise self.error("weight_shape", f"does not match the weight's {list(weight.shape)}")
        return weight

    def _is_fp4_as_int8(self) -> bool:
        """DeepSeek-V4 stores MXFP4 so. No INT8 weight has E8M0 scales."""
        scale = self.tensors.get("weight_scale_inv")
        is_e8m0 = scale is not None and scale.dtype in (torch.uint8, E8M0)
        return is_e8m0 and self.peek("weight").dtype == torch.int8

    def _eight_bit(self, config: Config) -> Quantized:
        """DeepSeek's `weight_scale_inv` multiplies, as compressed-tensors' `weight_scale` does."""
        data = self.take("weight")
        if data.dtype not in (*FP8, torch.int8):
            raise self.error("weight", f"is {dtype_name(data.dtype)}, but has a scale beside it")
        name = "weight_scale_inv" if "weight_scale_inv" in self.tensors else "weight_scale"
        scale, kind = self.take(name), "int8" if data.dtype == torch.int8 else "fp8"
        scale = scale.view(E8M0) if scale.dtype == torch.uint8 else scale
        formats = [f"{kind}_{scaling}" for scaling in ("tensor", "row", "block", "group")]
        if data.dim() == 2 and scale.dim() == 4 and scale.shape[1::2] == (1, 1):  # ModelOpt's
            scale, formats = scale[:, 0, :, 0], ["fp8_block"]
        elif name == "weight_scale_inv":
            formats.insert(0, "fp8_block")
        elif config.group_of(self.prefix, "float").get("weights", {}).get("strategy") == "group":
            formats.insert(0, "fp8_group")  # a row with one group would otherwise read as `fp8_row`
        if data.dim() == 3 and scale.shape in ((len(data),), (len(data), 1, 1)):  # for each expert
            scale, formats = scale.view(-1, 1, 1).expand(*data.shape[:2], 1), [f"{kind}_row"]
        for format in (*formats, "mxfp8"):
            try:
                weight = Quantized(data, scale, format)
            except (ValueError, TypeError):
                continue
            if "input_scale" in self.tensors and format != "mxfp8":
                top = largest(torch.int8 if kind == "int8" else E4M3)
                amax = self.number("input_scale", data.shape[:-2]) * top
                weight.inputs = Inputs(f"{kind}_tensor", amax)
            return weight
        given = f"is {dtype_name(scale.dtype)} of {list(scale.shape)}"
        raise self.error(name, f"{given}, which is no known scaling of {kind} {list(data.shape)}")

    def _four_bit(self, name: str) -> Quantized:
        """The scale's dtype tells MXFP4 from NVFP4."""
        dtype = self.peek("weight_scale").dtype
        if dtype in (torch.uint8, E8M0):
            return self._micro(name, "mxfp4")
        if dtype != E4M3:
            given = f"is {dtype_name(dtype)}"
            raise self.error("weight_scale", f"{given}, not NVFP4's E4M3 or MXFP4's E8M0")
        return self._packed_nvfp4() if name == "weight_packed" else self._modelopt_nvfp4()

    def _packed_nvfp4(self) -> Quantized:
        """compressed-tensors, whose global scales divide."""
        weight = self._micro("weight_packed", "nvfp4", 1 / self.number("weight_global_scale"))
        if "input_global_scale" in self.tensors:
            weight.inputs = Inputs("nvfp4", NVFP4_RANGE / self.number("input_global_scale"))
        return weight

    def _modelopt_nvfp4(self) -> Quantized:
        """Its global scales multiply."""
        weight = self._micro("weight", "nvfp4", self.number("weight_scale_2"))
        if "input_scale" in self.tensors:
            weight.inputs = Inputs("nvfp4", NVFP4_RANGE * self.number("input_scale"))
        return weight

    def _micro(self, name: str, format: str, global_scale: Tensor | None = None) -> Quantized:
        data, scale = self.take(name), self.take("weight_scale")
        try:
            return Quantized(data, scale, format, global_scale=global_scale)
        except (ValueError, TypeError) as error:
            if data.dim() < 2 or 2 * data.shape[-1] % FORMATS[format].group:  # whatever the scale
                raise self.error(name, f"cannot be read: {error}") from None
            given = f"is {list(scale.shape)} beside {list(data.shape)} bytes"
            fits = f"{format} has a scale for every {FORMATS[format].group} values"
            raise self.error(
                "weight_scale", f"{given}, but {fits}. No other size is read"
            ) from None


def mxfp4_experts(name: str, blocks: Tensor, scales: Tensor | None) -> Quantized:
    """gpt-oss keeps each group of 32 values as 16 bytes of a dimension of its own."""
    if scales is None:
        raise ValueError(f"{name} has no scales beside it: {name[:-6]}scales is missing.")
    if (blocks.shape, scales.dtype) != ((*scales.shape, 16), torch.uint8):
        given = f"{name} is {list(blocks.shape)} and its scales {list(scales.shape)}"
        raise ValueError(f"{given}, but MXFP4 has uint8 [..., K/32, 16] and [..., K/32].")
    return Quantized(blocks.flatten(-2), scales, "mxfp4")
