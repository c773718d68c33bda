"""The tuner. Its faults are shown on a simulated back end, and its real work on a GPU."""

import csv
import json

import pytest
import torch
from exact import DEVICE, needs_gpu, operands
from fake_kernel import Unreliable

import cutegemm
from cutegemm import tune
from cutegemm.core.gpu import CPU, NAMED
from cutegemm.dispatch import choice, registry, table
from cutegemm.dispatch.shape import Shape
from cutegemm.tools.tune import candidates, search
from cutegemm.tools.tune.inputs import bench_for
from cutegemm.tools.tune.worker import Worker


@pytest.mark.parametrize(
    ("winner", "outcome"),
    [
        ([96, 97, 98], "improved"),
        ([97, 98, 99], "tie"),
        ([99, 100, 101], "tie"),
        ([99.5, 99.5, 99.5], "default"),  # a better median, but a worse best
        ([90, 101, 101], "default"),
    ],
)
def test_the_verdict(winner, outcome):
    assert search.judge([99, 100, 101], winner, 3) == outcome
    assert search.judge([99, 100, 101], winner, 10) == outcome.replace("improved", "tie")


def test_candidates_come_from_every_back_end_that_can_serve():
    job = candidates.job_for(Shape(64, 4096, 4096), NAMED["H100"], [])
    folders = {candidate.kernel.name.split(".")[0] for candidate in job.candidates}
    assert folders == {"sm80", "sm90", "sm120", "triton_fallback"}
    assert job.candidates[0].config == choice.plans(job.problem, job.gpu)[0].config


def tune_fakes(monkeypatch, out, shapes, *configs):
    for module in (choice, registry, candidates):
        monkeypatch.setattr(module, "KERNELS", {"fake.gemm": Unreliable(*configs)})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # for the worker
    return tune.tune(shapes, out, tune.make_parser().parse_args(["--timeout", "5"]), "cpu")


def test_bad_candidates_are_recorded_and_passed_over(tmp_path, monkeypatch, capsys):
    reasons = {
        "raises": "out of registers",
        "one wrong value": "its result is wrong",
        "writes nothing": "its result is wrong",
        "crashes": "it crashed, with exit code 9",
        "hangs": "it hung",
    }
    out = tmp_path / "t.csv"
    assert not tune_fakes(monkeypatch, out, [Shape(8, 16, 32)], "slow", *reasons, "good")
    (row,) = table.read(out)
    assert (row.config, row.cells["verdict"]) == ("good", "improved")
    with (tmp_path / "t.failures.csv").open() as file:
        found = {x["candidate"]: x["reason"] for x in csv.DictReader(file)}
    assert len(found) == len(reasons)
    assert all(reason in found[f"fake.gemm {config}"] for config, reason in reasons.items())
    assert "5 candidates were passed over" in capsys.readouterr().out


def test_an_interrupted_run_resumes(tmp_path, monkeypatch):
    out, shapes, tuned = tmp_path / "t.csv", [Shape(m, 16, 32) for m in (1, 2, 3)], []
    usual = Worker.tune

    def interrupted(self, job, record):
        tuned.append(job.shape.m)
        if tuned == [1, 2]:
            raise KeyboardInterrupt
        return usual(self, job, record)

    monkeypatch.setattr(Worker, "tune", interrupted)
    with pytest.raises(KeyboardInterrupt):
        tune_fakes(monkeypatch, out, shapes, "good", "slow")
    assert [row.key.shape for row in table.read(out)] == shapes[:1]
    tune_fakes(monkeypatch, out, shapes, "good", "slow")
    assert tuned == [1, 2, 2, 3]
    assert [(r.config, r.cells["verdict"]) for r in table.read(out)] == [("good", "default")] * 3


def test_a_default_that_is_wrong_is_an_error(tmp_path, monkeypatch):
    out = tmp_path / "t.csv"
    (error,) = tune_fakes(monkeypatch, out, [Shape(8, 16, 32)], "one wrong value", "good")
    assert "8x16x32 bf16: fake.gemm one wrong value: its result is wrong" in error
    assert not table.read(out)


@pytest.mark.skipif(DEVICE == "cuda", reason="has a GPU")
def test_tuning_without_a_gpu_is_refused(tmp_path, capsys):
    (tmp_path / "s.csv").write_text("M,N,K\n1,8,8\n")
    with pytest.raises(SystemExit, match="1"):
        tune.main(["--shapes", str(tmp_path / "s.csv")])
    assert "needs a GPU" in capsys.readouterr().err


MOE = {"hidden_size": 512, "intermediate_size": 256, "num_experts": 16, "num_experts_per_tok": 2}


def moe_shapes(folder, formats):
    (folder / "config.json").write_text(json.dumps(MOE))
    flags = ["--model", str(folder), "--moe", "--m", "1,40", "--formats", formats]
    return flags, tune.shapes_of(tune.make_parser().parse_args(flags))


@pytest.mark.parametrize("formats", ["bf16", "fp8_block", "fp8_row:fp8_tensor", "bf16:nvfp4"])
def test_the_products_of_moe_have_keys_and_right_answers(tmp_path, formats):
    _, shapes = moe_shapes(tmp_path, formats)
    assert [x[:3] for x in shapes] == [(m, 512, k) for m in (2, 80) for k in (512, 256)]
    assert shapes[0].options.startswith("experts16 top2 unsorted gated")
    for shape in shapes:
        job = candidates.job_for(shape, CPU, [])
        assert Shape.of(job.problem) == shape
        bench = bench_for(job, "cpu")
        assert 0 < bench.checked_error(bench.calls(job.candidates[0])[0]) < 0.07


@needs_gpu
def test_moe_finds_the_rows_that_were_tuned_for_it(tmp_path, monkeypatch):
    monkeypatch.setenv("CUTEGEMM_TUNED", str(tmp_path / "t.csv"))
    tune.main([*moe_shapes(tmp_path, "fp8_block")[0], "--candidates", "2"])
    stacks = (cutegemm.quantize(torch.ones(16, 512, k).cuda(), "fp8_block") for k in (512, 256))
    x = torch.ones(40, 512).cuda().bfloat16()
    plan = cutegemm.explain(cutegemm.moe, x, *stacks, x[:, :2].long(), x[:, :2])
    products = [each for each in (*plan.preceded_by, plan) if each.problem.op == "gemm"]
    assert [each.source[:10] for each in products] == ["your table"] * 2


@needs_gpu
def test_a_real_call_finds_the_row_that_was_tuned_for_it(tmp_path, monkeypatch):
    (tmp_path / "s.csv").write_text("M,N,K\n40,1536,2560\n")
    monkeypatch.setenv("CUTEGEMM_TUNED", str(tmp_path / "t.csv"))
    tune.main(["--shapes", str(tmp_path / "s.csv"), "--formats", "fp8_block", "--candidates", "8"])
    (row,) = table.read(tmp_path / "t.csv")
    a, b, expected = operands("fp8_block", 40, 1536, 2560)
    plan = cutegemm.explain(a, b)
    assert (plan.source[:10], str(plan.config)) == ("your table", row.config)
    assert torch.equal(cutegemm.mm(a, b), expected.bfloat16())
