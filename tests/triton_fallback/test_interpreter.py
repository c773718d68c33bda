"""With no GPU, runs the tests marked `interpreted` again in Triton's interpreter."""

import os
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
import torch
import triton

SLOW = "attention decode", "softmax_options moe", "norm rotary"


@pytest.mark.skipif(torch.cuda.is_available(), reason="those tests run on the GPU")
@pytest.mark.skipif(
    triton.__version__.startswith("3.6") and numpy.lib.NumpyVersion(numpy.__version__) >= "2.4.0",
    reason="this Triton's interpreter fails with this NumPy",
)
@pytest.mark.parametrize(
    "topics", ["triton", "lora grouped", *(pytest.param(x, marks=pytest.mark.slow) for x in SLOW)]
)
def test_in_the_interpreter(topics):
    """It must be chosen before Triton is imported, hence a new process."""
    files = [next(Path(__file__).parents[1].rglob(f"test_{topic}.py")) for topic in topics.split()]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "interpreted"]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    child = subprocess.run([*command, *files], env=environment, capture_output=True, text=True)
    assert child.returncode == 0, child.stdout[-4000:]
    assert " passed" in child.stdout
