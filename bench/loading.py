"""Peak memory while a 16-bit Llama is quantised as it loads, and when it is loaded first."""

import argparse
import re
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import cutegemm
from bench.models import WIDTHS
from cutegemm.tools.tables import markdown_table

MIB = 2**20
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def by_config(folder: str, format: str) -> torch.nn.Module:
    config = cutegemm.hf.Config(format)
    return AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, device_map=DEVICE
    )


def in_two_steps(folder: str, format: str) -> torch.nn.Module:
    """On the CPU, transformers maps the file, so the copy stands for the move to a GPU."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    for x in model.parameters():
        x.data = x.data.to(DEVICE, copy=True)
    return cutegemm.quantize_model(model, format)


ROUTES = {
    "from_pretrained": cutegemm.from_pretrained,
    "hf.Config": by_config,
    "quantize_model": in_two_steps,
}


def resident(kind: str) -> int:
    return 1024 * int(re.findall(rf"{kind}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure(route: str, format: str | None, folder: str, tiny: str) -> list[object]:
    """The host's memory leaves out the mapped file, whose pages the system can drop at any time."""
    ROUTES[route](tiny, format)  # so that imports are not counted
    before, peak, start = resident("RssAnon"), 0, time.perf_counter()
    with ThreadPoolExecutor(1) as pool:
        loading = pool.submit(ROUTES[route], folder, format)
        while not loading.done():
            peak = max(peak, resident("RssAnon") - before)
            time.sleep(0.001)
    sizes = cutegemm.summary(loading.result()).nbytes, peak
    on_gpu = torch.cuda.max_memory_allocated() // MIB if DEVICE == "cuda" else None
    return [route, format, *(x // MIB for x in sizes), on_gpu, f"{time.perf_counter() - start:.1f}"]


def save(folder: str, layers: int, **widths: int) -> list[int]:
    """Returns each tensor's size in MiB."""
    config = LlamaConfig(num_hidden_layers=layers, **widths)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    return [x.nbytes // MIB for x in model.parameters()]


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.loading", description=__doc__)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--formats", nargs="+", default=["fp8_block", "nvfp4"])
    options, rows = parser.parse_args(), []
    with TemporaryDirectory() as folder, TemporaryDirectory() as tiny:
        save(tiny, 1, hidden_size=128, intermediate_size=128, vocab_size=128)
        sizes = save(folder, options.layers, **WIDTHS)
        print(f"{sum(sizes)} MiB in BF16, with a largest tensor of {max(sizes)} MiB")
        for format in options.formats:
            for route in ROUTES:
                with ProcessPoolExecutor(1, get_context("spawn")) as process:
                    rows.append(process.submit(measure, route, format, folder, tiny).result())
    print(markdown_table(["route", "format", "model MiB", "host MiB", "GPU MiB", "seconds"], rows))


if __name__ == "__main__":
    main()
