"""The one command that the owner of an untested GPU runs."""

import pytest
from exact import DEVICE

from bench import report


@pytest.mark.slow
def test_the_report_has_every_step_and_names_one_that_failed(tmp_path):
    out, options = tmp_path / "report.md", ["--formats", "bf16", "--rows", "16"]
    with pytest.raises(SystemExit, match="1"):
        report.main([*options, "--out", str(out), "--tests", "tests/no_such_file.py"])
    titles = [text.strip() for text in out.read_text().split("```")[:-1:2]]
    tuning = ["## Tuning: passed", "## tuned.csv"] * (DEVICE == "cuda")
    assert titles == [
        "## Self-checks: passed",
        "## Exact tests: failed",
        "## Sweep: passed",
        *tuning,
    ]
