"""`python -m cutegemm.sweep`."""

import csv
import json
from dataclasses import replace
from unittest.mock import Mock

import pytest
from exact import DEVICE
from sweeps import saved

from cutegemm import sweep
from cutegemm.tools import compare
from cutegemm.tools.sweep import layers, plot, results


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


def test_shapes_from_a_file(tmp_path, capsys):
    (tmp_path / "shapes.csv").write_text("M,N,K,bias\n3,128,256,\n16,256,128,true\n")
    files = [f"--{kind}={tmp_path / f'shapes.{kind}'}" for kind in ("json", "markdown")]
    sweep.main(["--shapes", str(tmp_path / "shapes.csv"), *files])
    rows = json.loads((tmp_path / "shapes.json").read_text())["rows"]
    assert [(r["m"], r["n"], r["k"], r["format"]) for r in rows] == [
        (3, 128, 256, "bf16"),
        (16, 256, 128, "bf16 bias"),
    ]
    assert capsys.readouterr().out.endswith((tmp_path / "shapes.markdown").read_text("utf-8"))


def test_several_devices_merge_into_one_table(tmp_path, capsys):
    ops = {"conv1d": [{"case": "8x8", "microseconds": 2.0, "ratios": {"clone": 0.5}}]}
    files = saved(tmp_path / "a", "one", 111.0), saved(tmp_path / "b", "two", 222.0, ops=ops)
    sweep.main(["--merge", *files])
    lines = [line.replace(" ", "") for line in capsys.readouterr().out.splitlines()]
    first = lines.index("|one|1000|111|")
    assert lines[first + 1] == "|two|1000|222|"
    assert "|two|8x8|2.00|0.500|" in lines


def test_the_plot_has_both_views(tmp_path):
    pytest.importorskip("matplotlib")
    sweep.main(["--formats", "bf16", "--sizes", "128", "--plot", str(tmp_path / "p.svg")])
    picture = (tmp_path / "p.svg").read_text()
    assert "M = N = K" in picture
    assert "M, at N = " in picture


def test_the_plot_leaves_out_a_peer_that_stood_in():
    axes = pytest.importorskip("matplotlib.figure").Figure().add_subplot()
    row = results.Row("GPU", "fp8_block", None, "", 1, 1, 0, None, "block", 2, 1, 4, 128, 128)
    plot._draw(axes, [replace(row, m=1, peer="per-tensor"), row], by_m=True)
    drawn = {line.get_label(): list(line.get_xdata()) for line in axes.lines}
    assert drawn == {"cutegemm": [1, 4], "block": [4]}


def test_a_wrong_result_is_never_timed(monkeypatch, capsys):
    def last_row_wrong(a, b, **options):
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
        (["--ops", "softmax"], "--ops takes all"),
        (["--plot", "plot.txt"], "Use .png"),
        (["--merge", "README.md"], "README.md is not a sweep"),
        (["--merge", "a.json", "--sizes", "128"], "--merge goes only with"),
        (["--json", "no/such/folder/s.json"], "No such file"),
    ],
)
def test_refused(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        sweep.main(arguments)
    assert message in capsys.readouterr().err


def test_linear_is_timed_at_the_size_that_the_manual_gives(monkeypatch):
    monkeypatch.setattr(layers, "example", Mock(side_effect=InterruptedError))
    with pytest.raises(InterruptedError):
        next(layers.block_fp8())
    layers.example.assert_called_once_with("bf16:fp8_block", 1, 7168, 7168, "cuda")
