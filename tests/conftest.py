import os
import re
from pathlib import Path

import chips
import pytest

# A missing kernel must fail a test, not hand it to Triton.
os.environ["CUTEGEMM_STRICT"] = "1"

EXACT_SUITE = Path(__file__).parent / "ops/mm"
NEEDS_HARDWARE = re.compile(r"GPU|Hopper|this chip|--chip|too large to emulate")


def pytest_addoption(parser):
    add = parser.addoption
    add("--chip", choices=chips.STAND_INS, help="run the exact suite on another GPU's kernels")
    add("--examples", type=int, default=4, help="of each kind, in the property tests")
    add("--build", action="store_true", help="with no GPU: build what a run on an H100 will load")
    add("--strict-skips", action="store_true", help="fail on a skip that is not for a missing GPU")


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
    """Other tests plan for kernels that `--chip` may have removed."""
    is_other = collection_path.parent == EXACT_SUITE.parents[1] and collection_path.name != "ops"
    return (is_other and bool(config.getoption("chip"))) or None


def pytest_collection_modifyitems(items, config):
    def is_exact(item):
        return item.path.parent == EXACT_SUITE or item.get_closest_marker("every_chip")

    if config.getoption("chip"):
        items[:] = filter(is_exact, items)


def refuse_skip(report, config):
    if config.getoption("strict_skips") and report.skipped and not hasattr(report, "wasxfail"):
        if not NEEDS_HARDWARE.search(reason := report.longrepr[2]):
            report.outcome, report.longrepr = "failed", f"--strict-skips refuses this. {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return refuse_skip((yield), collector.config)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return refuse_skip((yield), item.config)
