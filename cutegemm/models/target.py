"""The format that `quantize_model` is to give a model's weights."""

from typing import NamedTuple

from cutegemm.formats.descriptors import find_format
from cutegemm.nn.weight import QuantizedWeight


class Target(NamedTuple):
    """What the weights are to be quantised to."""

    format: str | None
    group_size: int | None
    symmetric: bool

    def holds(self, weight: QuantizedWeight) -> bool:
        parts = weight.whole().parts
        if self.format is None or self.symmetric != (parts.zero_point is None):
            return False
        wanted = find_format(self.format, self.group_size, parts.shape[-1])
        return (parts.format.name, parts.format.group) == (wanted.name, wanted.group)
