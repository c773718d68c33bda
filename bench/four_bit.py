"""4-bit weights beside BF16 cuBLAS under CUDA graphs, with any quantiser of `x` counted.

QuACK and Humming are timed too, where they are installed.
"""

import argparse
import os
from functools import partial

import torch
from torch.nn.functional import linear

import cutegemm
from bench.peers import humming_layer, quack_layer
from cutegemm.tools import timing
from cutegemm.tools.tables import markdown_table

ROWS = [1, 8, 12, 16, 64, 256, 1024, 4096]
AS_IN_AWQ, AS_IN_KIMI = {"symmetric": False}, {"group_size": 32}
FP8 = {"activations": "fp8_row"}
# The weight's format and options, the dtype of `x`, and the options of `linear`.
CASES = {
    "int4": ("int4_group", {}, torch.bfloat16, {}),
    "int4_zero_points_fp16": ("int4_group", AS_IN_AWQ, torch.float16, {}),
    "int4_groups_of_32": ("int4_group", {"group_size": 32}, torch.bfloat16, {}),
    "int4_groups_of_32_bf16": ("int4_group", AS_IN_KIMI, torch.bfloat16, {}),
    "int4_fp8": ("int4_group", {}, torch.bfloat16, FP8),
    "int4_fp8_fast": ("int4_group", {}, torch.bfloat16, FP8 | {"accumulate": "fast"}),
    "mxfp4": ("mxfp4", {}, torch.bfloat16, {}),
    "mxfp4_fp16": ("mxfp4", {}, torch.float16, {}),
    "mxfp4_fp8": ("mxfp4", {}, torch.bfloat16, FP8),
    "mxfp4_fp8_fast": ("mxfp4", {}, torch.bfloat16, FP8 | {"accumulate": "fast"}),
    "nvfp4": ("nvfp4", {}, torch.bfloat16, {}),
}


def ratios(name: str, rows: list[int], n: int, k: int) -> dict[str, list[float]]:
    """For each library, cuBLAS's time over its own at each M."""
    (format, options, dtype, how), original = CASES[name], timing.random(n, k) * k**-0.5
    weight = cutegemm.quantize(original, format, **options)
    if options is AS_IN_AWQ or options is AS_IN_KIMI:  # those files have 16-bit scales
        scale, zero_point = weight.scale.to(dtype), weight.zero_point
        weight = cutegemm.Quantized(weight.data, scale, format, zero_point=zero_point)
    values, copies = weight.dequantize(dtype), timing.input_sets(weight)
    layers = {"cutegemm": [partial(cutegemm.linear, weight=w, **how) for (w,) in copies]}
    for library, make in (("QuACK", quack_layer), ("Humming", humming_layer)):
        if first := make(name, original):
            layers[library] = [first, *(make(name, original) for _ in copies[1:])]
    found = {library: [] for library in layers}
    for m in rows:
        x = timing.random(m, k, dtype=dtype)
        timing.require_close(layers["cutegemm"][0](x), linear(x, values), 0.05 if how else 0.01)
        for each in layers.values():
            timing.require_close(each[0](x), linear(x, original.to(dtype)), 0.2)
        calls = [[partial(layer, x.clone()) for layer in each] for each in layers.values()]
        peer = [partial(linear, *each) for each in timing.input_sets(x, values)]
        *times, cublas = timing.race([*calls, peer])
        for library, own in zip(layers, times, strict=True):
            found[library].append(timing.ratio(cublas, own))
    return found


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.four_bit", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=CASES, default=CASES, help="default: all")
    add("--rows", nargs="+", type=int, default=ROWS, help="the values of M")
    add("--size", nargs=2, type=int, default=(8192, 8192), metavar=("N", "K"))
    options, os.environ["CUTEGEMM_STRICT"] = parser.parse_args(), "1"
    rows = [
        (name, library, *found)
        for name in options.only
        for library, found in ratios(name, options.rows, *options.size).items()
    ]
    print(markdown_table(["case", "library", *(f"M = {m}" for m in options.rows)], rows))


if __name__ == "__main__":
    main()
