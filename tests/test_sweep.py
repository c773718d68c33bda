"""`python -m cutegemm.sweep`."""

import csv
import json

import pytest
from exact import DEVICE

from cutegemm import sweep
from cutegemm.measure import compare


def test_tables_json_and_csv_agree(tmp_path, capsys):
    files = ["--json", str(tmp_path / "s.json"), "--csv", str(tmp_path / "s.csv")]
    sweep.main(["--formats", "bf16, FP8_block,bf16:nvfp4", "--sizes", "256,128", *files])
    printed = capsys.readouterr().out
    rows = json.loads((tmp_path / "s.json").read_text())["rows"]
    with (tmp_path / "s.csv").open() as file:
        assert [float(row["tflops"]) for row in csv.DictReader(file)] == [r["tflops"] for r in rows]
    formats = ["bf16", "fp8_block", "bf16:nvfp4"]
    assert [(r["format"], r["size"]) for r in rows] == [(f, n) for f in formats for n in (128, 256)]
    assert "memcpy GB/s" in printed
    for row in rows:
        assert row["tflops"] == pytest.approx(2 * row["size"] ** 3 / row["microseconds"] / 1e6)
        assert row["kernel"] in printed
        assert (row["device"] == "CPU reference") == (row["ratio"] is None) == (DEVICE == "cpu")
    assert ("No GPU was found" in printed) == (DEVICE == "cpu")


def test_a_wrong_result_is_never_timed(monkeypatch, capsys):
    def last_row_wrong(a, b):
        result = a @ b
        result[-1] = 0
        return result

    monkeypatch.setattr(compare, "mm", last_row_wrong)
    with pytest.raises(SystemExit, match="1"):
        sweep.main(["--formats", "bf16", "--sizes", "256"])
    printed = capsys.readouterr()
    assert "bf16 at 256: the result is wrong" in printed.err
    assert "TFLOPS" not in printed.out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--sizes", "1k"], "positive integers"),
        (["--sizes", "100", "--formats", "mxfp4"], "multiple of 32"),
        (["--formats", "bf17"], "Unknown format"),
        (["--json", "no/such/folder/s.json"], "No such file"),
    ],
)
def test_refused(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        sweep.main(arguments)
    assert message in capsys.readouterr().err
