"""Files that a killed run left, that others must not read, or that other programs open."""

import csv
import json
from contextlib import suppress

import pytest
from sweeps import saved

import cutegemm
from cutegemm import sweep
from cutegemm.core.gpu import NAMED
from cutegemm.dispatch import record, table
from cutegemm.dispatch.shape import Shape
from cutegemm.formats.checkpoints.config import Config
from cutegemm.tools.cases import example
from cutegemm.tools.tune.candidates import Job
from cutegemm.tools.tune.run import Failures


@pytest.fixture
def record_run(tmp_path, monkeypatch):
    """Records a product for each M, as a new process would, and returns the file."""
    monkeypatch.setenv("CUTEGEMM_RECORD", str(path := tmp_path / "calls.jsonl"))

    def run(*rows):
        for cached in (record._append, record._earlier_lines):
            with suppress(AttributeError):  # `--chip` wraps the first
                cached.cache_clear()
        for m in rows:
            record.note(
                cutegemm.explain(*example("bf16", m, 16, 32, "meta"), gpu="H100").problem, None
            )
        return path

    return run


def test_the_same_run_adds_nothing_to_a_record(record_run):
    first = record_run(1, 2).read_bytes()
    assert record_run(1, 2).read_bytes() == first


def test_a_record_loses_only_its_torn_line(record_run):
    whole = (path := record_run(1, 2)).read_text()
    for end in range(whole.index("\n") + 2, len(whole) - 1, 7):
        path.write_text(whole[:end])
        with pytest.warns(UserWarning, match="line 2, was cut short"):
            assert [entry.problem.m for entry in record.read(record_run(3))] == [1, 3]
    path.write_text(whole[:-1])
    assert [entry.problem.m for entry in record.read(record_run(3))] == [1, 2, 3]


def test_a_list_of_failures_loses_only_its_torn_line(tmp_path):
    failures = Failures(tmp_path / "t.csv")
    job = Job(*[None] * len(Job._fields))._replace(
        gpu=NAMED["H100"], shape=Shape(1, 2, 3), candidates=["best", "a,1", "b,1", "c,1"]
    )
    failures.record(job, "a,1", "it hung")
    start = failures.path.stat().st_size
    failures.record(job, "b,1", 'it said "né",\nand crashed')
    whole = failures.path.read_bytes()
    for end in range(start, len(whole)):
        failures.path.write_bytes(whole[:end])
        failures.record(job, "c,1", "=1+1")
        assert set(failures.without_known([job])[0].candidates) <= {"best", "b,1"}
        with failures.path.open(errors="replace") as file:
            assert list(csv.reader(file))[-1][2:] == ["c,1", "'=1+1"]


def test_an_updated_table_keeps_its_mode(tmp_path):
    rows = [table.Row.make(table.Key("sm90", 132, Shape(m, 8, 8)), "k", "c") for m in (1, 2)]
    table.update(path := tmp_path / "t.csv", rows[:1])
    path.chmod(0o600)
    table.update(path, rows[1:])
    assert (path.stat().st_mode & 0o777, len(table.read(path))) == (0o600, 2)


def test_a_label_stays_text_in_each_report(tmp_path, capsys):
    label = "=1+1|<b>\nx"
    sweep.main(["--merge", saved(tmp_path / "a", label, 111.0), "--csv", str(tmp_path / "r.csv")])
    assert r"|=1+1\|\<b>x|1000|111|" in capsys.readouterr().out.replace(" ", "")
    with (tmp_path / "r.csv").open() as file:
        assert [row["device"] for row in csv.DictReader(file)] == ["'=1+1|<b> x"]


@pytest.mark.parametrize(
    ("key", "scheme"),
    [
        ("quantization_config", "fp8"),
        ("weight_block_size", {"weight_block_size": 128}),
        ("weight_block_size", {"weight_block_size": ["128", None]}),
        ("config_groups", {"config_groups": [1]}),
        ("weights", {"config_groups": {"a": {"weights": "int"}}}),
        ("targets", {"config_groups": {"a": {"targets": "Linear"}}}),
        ("num_bits", {"config_groups": {"a": {"input_activations": {"num_bits": [8]}}}}),
    ],
)
def test_a_checkpoints_value_of_the_wrong_type_is_named(tmp_path, key, scheme):
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": scheme}))
    with pytest.raises(ValueError, match=f"{key} is .*, but must be"):
        Config.read(tmp_path)
