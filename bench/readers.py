"""The time and the memory that reading each kind of file takes, at two sizes. It needs no GPU."""

import json
import resource
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file

import cutegemm
from cutegemm.dispatch import record, table
from cutegemm.dispatch.shape import Shape
from cutegemm.tools.cases import problem_of
from cutegemm.tools.shapes import gather
from cutegemm.tools.tables import markdown_table

MEMORY_CAP = 4 * 2**30
Reader = Callable[[], object]


def checkpoint(folder: Path, count: int) -> Reader:
    """Its config names each layer, as `export` does."""
    names = [f"model.layers.{i}.proj" for i in range(count)]
    state = {f"{x}.weight": torch.ones(16, 16).to(torch.float8_e4m3fn) for x in names}
    state |= {f"{x}.weight_scale": torch.ones(16, 1) for x in names}
    save_file(state, folder / "a.safetensors")
    index = {"weight_map": dict.fromkeys(state, "a.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    group = {"targets": names, "weights": {"num_bits": 8, "type": "float", "strategy": "channel"}}
    scheme = {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}
    (folder / "config.json").write_text(json.dumps({"quantization_config": scheme}))
    return partial(cutegemm.load, folder)


def shapes(folder: Path, count: int) -> Reader:
    (path := folder / "x.csv").write_text(
        "M,N,K\n" + "".join(f"{m + 1},4096,4096\n" for m in range(count))
    )
    return partial(gather.from_file, path, "bf16")


def tuned(folder: Path, count: int) -> Reader:
    keys = (table.Key("sm90", 132, Shape(m + 1, 4096, 4096)) for m in range(count))
    rows = [table.Row.make(key, "sm90.persistent", "128x256x64") for key in keys]
    table.update(path := folder / "x.csv", rows)
    return partial(table.read, path)


def calls(folder: Path, count: int) -> Reader:
    problem = asdict(problem_of(Shape(1, 4096, 4096)))
    entry = {"version": record.VERSION, "kernel": None, "config": None}
    lines = (json.dumps(entry | {"problem": problem | {"m": m}}) for m in range(count))
    (path := folder / "x.jsonl").write_text("\n".join(lines))
    return partial(record.read, path)


def measure(write: Callable[[Path, int], Reader], count: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        read = write(Path(folder), count)
        start = time.perf_counter()
        read()
        seconds = time.perf_counter() - start
        tracemalloc.start()
        read()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return f"{seconds:.2f} s, {peak / 2**20:.0f} MiB"


def main() -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    cases = {
        "a checkpoint's layers": (checkpoint, 4000),
        "a shape file's rows": (shapes, 10_000),
        "a tuned table's rows": (tuned, 10_000),
        "a record's calls": (calls, 10_000),
    }
    rows = [
        (f"{name}: {count:,}", measure(write, count), measure(write, 10 * count))
        for name, (write, count) in cases.items()
    ]
    print(markdown_table(["file", "time, and Python's memory", "at ten times the size"], rows))


if __name__ == "__main__":
    main()
