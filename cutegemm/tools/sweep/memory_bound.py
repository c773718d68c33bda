"""The quantisers and sequence kernels, against a plain pass over the same memory."""

from collections.abc import Iterator
from functools import partial

import torch

from cutegemm.formats.descriptors import FORMATS
from cutegemm.formats.numeric import E4M3, dtype_name
from cutegemm.ops.quantize import quantize
from cutegemm.ops.sequence import causal_conv1d, gated_delta_chunk_output
from cutegemm.tools.timing import Timing, contest, random, require_close


def quantisers() -> Iterator[Timing]:
    cases = [("fp8_group", 256, 4096), ("fp8_group", 256, 8192)]
    cases += [(name, 4096, 7168) for name, format in FORMATS.items() if format.scale_dtypes]
    for dtype in (torch.float32, torch.bfloat16):
        for name, rows, k in cases:
            x, ours = random(rows, k, dtype=dtype), partial(quantize, format=name)
            require_close(ours(x).dequantize(), x, 0.15 if FORMATS[name].packing > 1 else 0.04)
            case = f"{name} from {dtype_name(dtype)}, {rows}x{k}"
            yield contest(case, ours, {"a cast to FP8": lambda x: x.to(E4M3)}, [x])


def convolutions() -> Iterator[Timing]:
    for channels, length in ((1536, 2048), (2560, 2048), (2560, 4096)):
        shapes = (1, channels, length), (channels, 4), (channels,)
        x, weight, bias = (random(*shape, dtype=torch.float32) for shape in shapes)
        ours = partial(causal_conv1d, weight=weight, bias=bias)
        for order, laid_out in (("first", x), ("last", x.mT.contiguous().mT)):
            require_close(
                ours(laid_out), causal_conv1d(x.cpu(), weight.cpu(), bias.cpu()).cuda(), 1e-5
            )
            case = f"{channels}x{length}, channel {order}"
            yield contest(case, ours, {"clone": torch.clone}, [laid_out])


def gated_delta() -> Iterator[Timing]:
    q, k, v = (random(4, 4096, 16, 128) for _ in range(3))
    h = random(4, 64, 16, 128, 128)
    g = -torch.rand(4, 64, 64, 16, device="cuda").cumsum(2).view(4, 4096, 16) / 10
    inputs = q, k, v, h, g
    expected = gated_delta_chunk_output(*(x[:1].cpu() for x in inputs)).cuda()  # the reference
    require_close(gated_delta_chunk_output(*inputs)[:1], expected, 0.01)
    time = contest("", gated_delta_chunk_output, {}, inputs).microseconds
    moved = sum(x.nbytes for x in (*inputs, v))
    yield Timing("4x4096x16x128", time, {"1 TB/s": moved / time / 1e6})
