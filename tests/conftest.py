import os
from pathlib import Path

import chips
import pytest

# A missing kernel must fail a test, not hand it to Triton.
os.environ["CUTEGEMM_STRICT"] = "1"

EXACT_SUITE = Path(__file__).parent / "ops/mm"


def pytest_addoption(parser):
    add = parser.addoption
    add("--chip", choices=chips.STAND_INS, help="run the exact suite on another GPU's kernels")
    add("--examples", type=int, default=4, help="of each kind, in the property tests")
    add("--build", action="store_true", help="with no GPU: build what a run on an H100 will load")


def pytest_configure(config):
    if name := config.getoption("chip"):
        if chips.REAL and chips.REAL.arch != "sm90":
            raise pytest.UsageError("--chip needs a Hopper GPU, or none. Leave it out.")
        chips.stand_in(name)
    if config.getoption("build"):
        chips.build_each_call()
    if chips.INTERPRETED:
        chips.interpret()


def pytest_ignore_collect(collection_path, config):
    is_other = collection_path.parent != EXACT_SUITE
    return True if config.getoption("chip") and collection_path.is_file() and is_other else None
