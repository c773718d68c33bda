"""A layer that is both ours and PEFT's, so that PEFT's own calls still find it."""

from itertools import groupby
from typing import cast

from peft.tuners.lora.layer import Linear as PeftLinear
from torch import Tensor

from cutegemm.nn.lora import LoRALinear


class PeftLoRALinear(PeftLinear, LoRALinear):
    # PEFT is not type-checked, so torch would claim these of its attributes as tensors or modules.
    active_adapters: list[str]
    lora_variant: dict[str, object]
    lora_bias: dict[str, bool]

    def forward(self, x: Tensor, *args: object, **kwargs: object) -> Tensor:
        """PEFT runs what the fused kernels do not cover, such as DoRA or stacked adapters."""
        each_sample = cast(list[str] | None, kwargs.get("adapter_names"))
        asked = self.active_adapters if each_sample is None else dict.fromkeys(each_sample)
        names = [name for name in asked if name in self.lora_A]
        is_plain = not any(name in self.lora_variant or self.lora_bias[name] for name in names)
        is_off = self.disable_adapters or self.merged or not names
        is_stacked = each_sample is None and len(names) > 1
        if is_off or args or not is_plain or is_stacked or not self.can_fuse(names):
            return PeftLinear.forward(self, x, *args, **kwargs)
        PeftLinear._check_forward_args(self, x, *args, **kwargs)
        rows = x.numel() // x.shape[-1]
        if each_sample is None:
            return self.fused(x, names, [(0, rows)])
        segments = [
            (names.index(name) if name in names else None, rows // len(x) * len(list(run)))
            for name, run in groupby(each_sample)
        ]
        return self.fused(x, names, segments)
