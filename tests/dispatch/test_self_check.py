"""The check before a kernel's first use on an untried GPU, and `doctor`.

Faults are planted in a kernel that goes by an sm90 kernel's name. With no GPU, the reference
stands in both for it and for Triton.
"""

import json
import os
import time
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch
from chips import CHIP
from exact import DEVICE, explain, guarded, integers, needs_gpu, operands, prepare

import cutegemm
from cutegemm import KernelUnavailableError, doctor
from cutegemm.core import settings
from cutegemm.core.attention import AttentionProblem
from cutegemm.core.gpu import CPU, NAMED
from cutegemm.dispatch import binding, choice, samples, self_check, trial
from cutegemm.dispatch import launch as launch_module
from cutegemm.dispatch.launch_cache import clear_caches
from cutegemm.dispatch.registry import KERNELS
from cutegemm.dispatch.self_check import Verdict
from cutegemm.ops import explain as explain_module
from cutegemm.sm90.gemm.host import Sm90Gemm
from cutegemm.tools import precompile
from cutegemm.triton_fallback.gemm.host import TritonGemm

pytestmark = pytest.mark.skipif(CHIP.folder != "sm90", reason="needs Hopper, or no GPU")
REFERENCE = KERNELS["reference.gemm"]
UNTRIED = replace(NAMED["H100"], name="NVIDIA Untried")


@dataclass(frozen=True)
class Planted(Sm90Gemm):
    """Notes each launch's process in a file, then does what another file says."""

    folder_name: str = ""

    def bind(self, problem, config, gpu):
        real = super() if DEVICE == "cuda" else REFERENCE
        run, folder = real.bind(problem, config, gpu), Path(self.folder_name)

        def launch(args):
            out, fault = args.out, (folder / "fault").read_text()
            with (folder / "launches").open("a") as file:
                file.write(f"{os.getpid()}\n")
            if fault == "no memory":
                raise torch.OutOfMemoryError("CUDA out of memory.")
            if fault == "hang":
                torch.cuda._sleep(2**62) if DEVICE == "cuda" else time.sleep(1000)
            if fault == "crash":
                out.view(-1)[torch.tensor([2**30], device=DEVICE)] = 0
            if fault == "abort":
                os.abort()
            run(args)
            out[-1, -1] += 64 * (fault == "wrong")

        return launch


class PlantedTriton(TritonGemm):
    """The same for the kernel that serves where the other has failed."""

    def __init__(self, folder):
        self.folder = folder

    def bind(self, problem, config, gpu):
        run = (super() if DEVICE == "cuda" else REFERENCE).bind(problem, config, gpu)

        def launch(args):
            with (self.folder / "fallbacks").open("a") as file:
                file.write(f"{os.getpid()}\n")
            run(args)
            args.out[-1, -1] += 64 * (self.folder / "triton is wrong").exists()

        return launch


class Scene:
    def __init__(self, folder):
        self.folder = folder
        self.a, self.b, self.expected = operands("bf16", 8, 512, 512)

    def plant(self, fault):
        (self.folder / "fault").write_text(fault)

    def multiply(self, **options):
        assert torch.equal(cutegemm.mm(self.a, self.b, **options), self.expected.bfloat16())

    def launches(self):
        """Of the planted kernel: in this process, and in others."""
        pids = (self.folder / "launches").read_text().split()
        return pids.count(str(os.getpid())), len(pids) - pids.count(str(os.getpid()))

    @property
    def fallbacks(self):
        """The launches of Triton's kernel in this process."""
        return (self.folder / "fallbacks").read_text().split().count(str(os.getpid()))

    def restart(self):
        """Forget all that a new process would not know."""
        clear_caches()
        self_check._verdicts.clear()
        binding._warn_once.cache_clear()


@pytest.fixture
def scene(tmp_path, monkeypatch):
    scene = Scene(tmp_path)
    (tmp_path / "launches").touch()
    (tmp_path / "fallbacks").touch()
    prepare(explain(scene.a, scene.b))
    (tmp_path / "cache").mkdir()
    if DEVICE == "cuda":  # kernels come from the usual cache, and verdicts stay here
        (settings.cache_dir() / "sm90.skinny").mkdir(parents=True, exist_ok=True)
        (tmp_path / "cache/sm90.skinny").symlink_to(settings.cache_dir().resolve() / "sm90.skinny")
    monkeypatch.setenv("CUTEGEMM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("CUTEGEMM_SELF_CHECK", raising=False)
    for module in (launch_module, explain_module):
        monkeypatch.setattr(module, "gpu_of", lambda device: UNTRIED)
    planted = Planted(**vars(KERNELS["sm90.skinny"]), folder_name=str(tmp_path))
    monkeypatch.setitem(KERNELS, "sm90.skinny", planted)
    monkeypatch.setitem(KERNELS, "triton_fallback.gemm", PlantedTriton(tmp_path))
    scene.restart()
    yield scene
    scene.restart()


def test_a_sound_kernel_is_checked_once_in_another_process(scene):
    scene.plant("none")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(2):
            scene.multiply()
            scene.multiply()
            scene.restart()
    assert (scene.launches(), scene.fallbacks) == ((4, 1), 0)


@pytest.mark.parametrize(
    ("fault", "detail"),
    [("wrong", "1 of 403520 values"), ("hang", "it hung"), ("crash", ""), ("abort", "")],
)
def test_a_faulty_kernel_ends_in_a_right_answer_from_triton(scene, monkeypatch, fault, detail):
    scene.plant(fault)
    monkeypatch.setattr(self_check, "KERNEL_SECONDS", 2 if fault == "hang" else 20)
    for _ in range(2):  # the second time, the verdict comes from the disk
        with pytest.warns(UserWarning, match=rf"Triton.*sm90\.skinny.*failed \({detail}") as warned:
            scene.multiply(), scene.multiply()
        assert len(warned) == 1
        scene.restart()
    assert (scene.launches(), scene.fallbacks) == ((0, 1), 4)
    plan = cutegemm.explain(scene.a, scene.b)
    assert plan.kernel == "triton_fallback.gemm"
    assert "self-check" in plan.rejected["sm90.skinny"]
    with pytest.raises(KernelUnavailableError, match=r"cutegemm\.doctor"):
        scene.multiply(kernel="sm90")


def test_a_faulty_triton_kernel_is_an_error(scene, monkeypatch):
    (scene.folder / "triton is wrong").touch()
    for module in (launch_module, explain_module):
        monkeypatch.setattr(module, "gpu_of", lambda device: replace(UNTRIED, arch="sm75"))
    for _ in range(2):
        with pytest.raises(
            KernelUnavailableError, match=r"triton_fallback\.gemm.*values were wrong"
        ):
            scene.multiply()
        scene.restart()
    assert scene.fallbacks == 0


def test_a_split_of_k_has_its_own_verdict():
    a, b, _ = operands("bf16", 8, 512, 8192)
    problem = cutegemm.explain(a, b).problem
    for gpu in ("A100", "H200", "B200", "RTX5090", "MI300X"):
        trials = list(map(binding.trial_of, choice.plans(problem, NAMED[gpu])))
        split, whole = ({x.path for x in trials if (x.config.split_k > 1) == y} for y in (1, 0))
        assert split
        assert whole
        assert split.isdisjoint(whole)


@needs_gpu
@pytest.mark.parametrize("op", ["gemm", *precompile.OPS])
def test_tritons_kernels_pass_their_checks(op):
    """A wrong verdict would be an error on a GPU that has no other kernel."""
    formats, amd = ["bf16", "fp8_block", "int8_row", "int4_group", "nvfp4"], NAMED["MI300X"]
    plans = [x for name in formats for x in precompile.gemm_plans(name, amd)]
    plans = plans if op == "gemm" else precompile.op_plans(op, formats[:2], amd)
    chosen = (choice.choose(x.problem, CHIP.gpu, "triton") for x in plans)
    for family, each in {x.family: x for x in map(binding.trial_of, chosen)}.items():
        assert trial.judge(each, torch.device("cuda"), 0) == Verdict("passed"), family


def test_a_check_that_could_not_run_is_tried_again_later(scene, monkeypatch):
    scene.plant("no memory")
    with pytest.warns(UserWarning, match="not run.*out of memory.*tried again"):
        scene.multiply()
    scene.plant("none")
    scene.multiply()
    assert (scene.launches(), scene.fallbacks) == ((0, 1), 2)
    assert not binding.trial_of(cutegemm.explain(scene.a, scene.b)).path.exists()
    later = time.monotonic() + self_check.RETRY_SECONDS
    monkeypatch.setattr(self_check, "monotonic", lambda: later)
    scene.multiply()
    assert (scene.launches(), scene.fallbacks) == ((1, 2), 2)


@needs_gpu
def test_no_check_runs_during_graph_capture(scene):
    scene.plant("none")
    graph = torch.cuda.CUDAGraph()
    with pytest.warns(UserWarning, match="graph is being captured"), torch.cuda.graph(graph):
        captured = cutegemm.mm(scene.a, scene.b)
    graph.replay()
    assert torch.equal(captured, scene.expected.bfloat16())
    assert (scene.launches(), scene.fallbacks) == ((0, 0), 1)
    scene.multiply()
    assert scene.launches() == (1, 1)


def test_no_check_runs_on_a_tested_model_or_when_turned_off(scene, monkeypatch):
    scene.plant("none")
    monkeypatch.setenv("CUTEGEMM_SELF_CHECK", "0")
    scene.multiply()
    scene.restart()
    monkeypatch.delenv("CUTEGEMM_SELF_CHECK")
    monkeypatch.setattr(launch_module, "gpu_of", lambda device: NAMED["H100"])
    scene.multiply()
    assert scene.launches() == (2, 0)


@pytest.mark.parametrize("damage", ["", "[1]", json.dumps({"outcome": "maybe", "detail": ""})])
def test_a_damaged_verdict_is_replaced(scene, monkeypatch, damage):
    monkeypatch.setattr(self_check, "_ask", lambda trial, device: Verdict("passed"))
    path = binding.trial_of(cutegemm.explain(scene.a, scene.b)).path
    path.parent.mkdir()
    path.write_text(damage)
    scene.plant("none")
    scene.multiply()
    assert json.loads(path.read_text())["outcome"] == "passed"


@pytest.mark.parametrize("gpu", ["RTX4090", "H100", "B200", "RTX5090"])
@pytest.mark.parametrize(
    ("formats", "options"),
    [
        ("int8", {}),
        ("fp8_tensor", {}),
        ("fp8_row:fp8_block", {"scale_dtype": torch.bfloat16}),
        ("fp8_block", {"group": 64}),
        ("nvfp4", {"layout": "swizzled"}),
        ("mxfp4", {}),
        ("fp16:mxfp8", {}),
    ],
)
def test_a_trial_needs_only_the_build_that_the_call_does(gpu, formats, options):
    a, b, _ = operands(formats, 40, 256, 416, **options)
    bias = None if formats == "int8" else guarded(integers(256).half())
    plans = [cutegemm.explain(a, b, bias=bias, gpu=gpu)]
    if formats == "fp8_tensor":
        plans.append(cutegemm.explain(a.data, b.data, 1.0, 2.0, activation="silu", gpu=gpu))
    for plan in plans:
        small, args, *_ = samples.sample(plan.problem)
        assert replace(plan, problem=small).builds() == plan.builds()
        out = torch.empty(samples.M, samples.N, dtype=torch.float64)
        REFERENCE.bind(small, None, CPU)(args._replace(out=out))
        assert out.isfinite().all()
        assert len(out.unique()) > 100


@pytest.mark.parametrize("gpu", ["A100", "B200", "RTX5090", "MI300X"])
def test_doctor_tries_each_family(gpu):
    plans = precompile.gemm_plans("bf16", NAMED[gpu])
    families = [found.family for found in doctor.trials(plans)]
    assert sorted(families) == sorted({binding.trial_of(plan).family for plan in plans})
    assert {family.split(",")[0] for family in families} == {
        "A100": {"sm80.multistage", "sm80.skinny"},
        "B200": {"sm100.persistent", "sm100.skinny"},
        "RTX5090": {"sm120.persistent", "sm120.skinny"},
        "MI300X": {"triton_fallback.gemm"},
    }[gpu]
    assert any("split K" in family for family in families)


def test_doctor_prints_a_report(capsys):
    for found in doctor.trials(precompile.gemm_plans("bf16", CHIP.gpu)):
        prepare(cutegemm.Plan(found.problem, found.gpu, found.kernel.name, found.config))
    doctor.main(["--formats", "bf16"])
    report = capsys.readouterr().out
    for part in ("GPU: ", f"torch: {torch.__version__}", "cache: ", "| bf16 ", "| passed"):
        assert part in report
    assert ("sm90.skinny" if DEVICE == "cuda" else "reference.gemm") in report


def test_doctor_fails_with_a_check_or_a_bad_format(capsys, monkeypatch):
    monkeypatch.setattr(doctor, "examine", lambda trial, device: Verdict("failed", "it hung"))
    with pytest.raises(SystemExit, match="1"):
        doctor.main(["--formats", "bf16"])
    assert "failed (it hung)" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="2"):
        doctor.main(["--formats", "fp7"])
    assert "Unknown format 'fp7'" in capsys.readouterr().err


def fused_calls():
    def t(*shape):
        return torch.empty(shape, dtype=torch.bfloat16, device="meta")

    gated = {"activation": "swiglu", "residual": t(2048, 2048), "out_format": "mxfp8"}
    yield (t(2048, 512), t(4096, 512).T), gated
    yield (t(4, 300, 512), t(4, 131, 512).mT), {"residual": t(4, 300, 131)}
    for format in ("fp8_block", "fp8_row"):
        yield (cutegemm.linear, t(2, 4096), cutegemm.quantize(t(4096, 4096), format)), {}


@pytest.mark.parametrize("gpu", ["H200", "RTX4090", "B200"])
@pytest.mark.parametrize(("arguments", "options"), list(fused_calls()))
def test_a_trial_has_all_that_the_call_fuses(gpu, arguments, options):
    plan = cutegemm.explain(*arguments, gpu=gpu, **options)
    own = binding.trial_of(plan)
    small, args, *_ = samples.sample(own.problem)
    assert own.kernel.builds(small, plan.config, plan.gpu) == plan.builds()[-1:]
    assert own._replace(problem=small).family == own.family
    REFERENCE.bind(small, None, CPU)(args)
    assert args.out.float().isfinite().all()
    assert len(args.out.float().unique()) > 50


@pytest.mark.parametrize("group", [1, 2, 4])
def test_the_sample_of_attention_has_query_heads_that_share_a_kv_head(group):
    small, args, *_ = samples.sample(AttentionProblem("bfloat16", 128, group=group))
    assert small.group == group
    assert args.q.shape[2] > args.k.shape[2] > 1
