"""Which of compressed-tensors' layouts a server has a kernel for."""

from cutegemm.formats.checkpoints.schemes import joined_with
from cutegemm.formats.quantized import Quantized, as_quantized
from cutegemm.formats.slicing import by_row

# A server joins these after the others, so only their last block may be short.
JOINED_LAST = "v_proj", "value", "wv", "v", "kv_a_proj_with_mqa", "up_proj", "w3", "wi_1"


def as_served(name: str, weight: Quantized, activations: str | None, is_expert: bool) -> Quantized:
    """The same values in a layout that vLLM reads. It raises if there is none."""
    format, rows = weight.parts.format, weight.shape[0]
    if format.name == "fp8_group":
        raise ValueError('Servers have no kernel for fp8_group. Use "fp8_block" or "fp8_row".')
    is_cut = format.rows > 1 and rows % format.rows and name.rpartition(".")[2] not in JOINED_LAST
    if is_cut and joined_with(name):
        raise ValueError(
            f"Servers join it to other layers, so fp8_block needs a multiple of {format.rows} "
            f'rows, but it has {rows}. Use "fp8_row".'
        )
    if not is_expert or format.family != "scaled fp8":
        return weight
    if activations is None:
        raise ValueError('Servers run FP8 experts only on FP8. Use activations="auto".')
    # An expert's weight and activations must both have one scale, or both one for each row.
    if format.group or activations != "fp8_tensor":
        return weight if format.group else as_quantized(by_row(weight.parts))
    scale = weight.parts.linear_scale().flatten()
    if (scale != scale[0]).any():
        raise ValueError(
            'Servers pair experts in fp8_row with the same. Use activations="fp8_row".'
        )
    whole = Quantized(weight.data, scale[0], "fp8_tensor", global_scale=weight.global_scale)
    whole.inputs = weight.inputs
    return whole
