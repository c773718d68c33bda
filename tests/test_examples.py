"""Runs each example as a user would."""

import os
import subprocess
import sys
from math import log
from pathlib import Path

import pytest

import cutegemm

ROOT = Path(__file__).parent.parent
TORCHRUN = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"


def run(name, *launcher, python=sys.executable, arguments=()):
    path = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    command = [python, *launcher, ROOT / "examples" / f"{name}.py", *arguments]
    child = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True, timeout=600
    )
    assert child.returncode == 0, child.stderr[-3000:]
    return child.stdout


def number_after(words, text):
    return float(text.split(words)[1].split()[0])


def test_first_gemm():
    printed = run("first_gemm")
    assert "kernel    sm90." in printed
    assert number_after("relative error:", printed) == pytest.approx(0.037, abs=0.003)


def test_generate_with_a_pretrained_model():
    pytest.importorskip("transformers", "5")
    printed = run("generate")
    assert "fp8_block     78.9%" in printed
    assert "Paris" in printed


@pytest.mark.slow
def test_gptq_with_a_pretrained_model(tmp_path):
    if not (python := os.environ.get("LLMCOMPRESSOR_PYTHON")):
        pytest.skip("needs LLMCOMPRESSOR_PYTHON")
    run("gptq", python=python, arguments=[ROOT / "LICENSE", tmp_path, "4"])
    assert "int4_group    78.9%" in run("generate", arguments=[tmp_path, "int4_group"])
    from bench.perplexity import perplexity, windows_of

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    calibrated = cutegemm.from_pretrained(tmp_path)
    rounded = cutegemm.from_pretrained(name, "int4_group", group_size=64)
    text = windows_of(name, ROOT / "LICENSE", 1, calibrated.device)
    assert perplexity(calibrated, text) < perplexity(rounded, text)


def test_lora():
    pytest.importorskip("peft")
    printed = run("lora")
    assert number_after("loss:", printed) == pytest.approx(log(256), abs=0.1)  # a random model's
    assert number_after(" to", printed) < 4.4


@pytest.mark.parametrize("name", ["tensor_parallel", "expert_parallel"])
def test_two_ranks(name):
    assert number_after("2 ranks agree with one, to", run(name, *TORCHRUN.split())) < 4e-3
