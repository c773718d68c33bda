"""Every op takes one route, so `explain`, `kernel=`, records and the self-check serve them all."""

import pytest
import torch
from chips import CHIP
from exact import DEVICE, needs_gpu

import cutegemm
from cutegemm import KernelUnavailableError, precompile
from cutegemm.core.gpu import CPU, NAMED
from cutegemm.dispatch import binding, launch, record, trial
from cutegemm.dispatch.launch_cache import clear_caches
from cutegemm.dispatch.registry import KERNELS, PROBLEM_TYPES
from cutegemm.dispatch.samples import sample
from cutegemm.dispatch.self_check import Trial, Verdict
from cutegemm.jit import cache
from cutegemm.tools.precompile import OPS, builds_of, gemm_plans, op_plans

H100 = NAMED["H100"]
FORMATS = ["bf16", "fp8_block", "bf16:nvfp4"]


def ones(*shape):
    return torch.ones(shape, dtype=torch.bfloat16, device=DEVICE)


def indices(*values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def kv_cache():
    return ones(2, 64, 2, 128), ones(2, 64, 2, 128), indices(64, 9)


# Each op's arguments, and the kernels that an H100 runs for them.
CALLS = {
    "mm": (lambda: (ones(256, 128), ones(256, 128).T), ["sm90.skinny"]),
    "linear": (
        lambda: (ones(8, 256), cutegemm.quantize(ones(128, 256), "nvfp4")),
        ["sm90.gemv"],
    ),
    "grouped_mm": (
        lambda: (ones(512, 128), ones(2, 256, 128).mT, indices(200, 512)),
        ["sm90.grouped"],
    ),
    "lora_linear": (
        lambda: (ones(64, 128), ones(256, 128), ones(8, 128), ones(256, 8), 2.0),
        ["triton_fallback.lora_down", "sm90.low_rank"],
    ),
    "quantize": (lambda: (ones(8, 256), "nvfp4"), ["triton_fallback.quantize"]),
    "attention": (lambda: [ones(1, 130, 2, 128)] * 3, ["sm90.attention"]),
    "decode_attention": (lambda: (ones(2, 1, 4, 128), *kv_cache()), ["sm90.decode"]),
    "append_kv": (lambda: (*ones(2, 2, 1, 2, 128), *kv_cache()), ["sm90.append_kv"]),
    "causal_conv1d": (lambda: (ones(1, 8, 32), ones(8, 4)), ["triton_fallback.causal_conv1d"]),
    "gated_delta_chunk_output": (
        lambda: (*[ones(1, 64, 2, 32)] * 3, ones(1, 1, 2, 32, 32), ones(1, 64, 2)),
        ["triton_fallback.gated_delta_chunk_output"],
    ),
}
each_op = pytest.mark.parametrize("name", CALLS)
IN_CUTE = [name for name, (_, kernels) in CALLS.items() if kernels[-1].startswith("sm90")]


@pytest.fixture(autouse=True)
def no_cached_launches():
    clear_caches()
    yield
    clear_caches()


def call_of(name):
    arguments = CALLS[name][0]()
    clear_caches()
    return getattr(cutegemm, name), arguments


def steps(plan):
    return [*plan.preceded_by, plan]


@each_op
def test_explain_names_the_kernels_of_any_gpu(name):
    op, arguments = call_of(name)
    on_h100 = steps(cutegemm.explain(op, *arguments, gpu="H100"))
    assert [plan.kernel for plan in on_h100] == CALLS[name][1]
    assert cutegemm.explain(op, *arguments, gpu="MI300X").kernel.startswith("triton_fallback.")


@each_op
def test_a_call_runs_what_explain_says_and_obeys_kernel(name, monkeypatch):
    (op, arguments), bound, bind = call_of(name), [], binding.bind
    monkeypatch.setattr(
        binding, "bind", lambda plan, forced: bound.append(plan) or bind(plan, forced)
    )
    plan = cutegemm.explain(op, *arguments)
    assert not bound
    op(*arguments)
    assert bound == steps(plan)
    for kernel in (plan, "triton" if DEVICE == "cuda" else "reference"):
        clear_caches()
        op(*arguments, kernel=kernel)
        assert bound[-1] == cutegemm.explain(op, *arguments, kernel=kernel)
    assert bound[-1].kernel.startswith(kernel)
    with pytest.raises(ValueError, match="Unknown kernel 'sm70'"):
        op(*arguments, kernel="sm70")
    with pytest.raises(ValueError, match="Leave out kernel="):
        op(*arguments, kernel="sm100" if CHIP.folder != "sm100" else "sm90")


@each_op
def test_precompile_builds_what_any_op_recorded(name, tmp_path, monkeypatch):
    (op, arguments), file, asked = call_of(name), tmp_path / "calls.jsonl", []
    monkeypatch.setenv("CUTEGEMM_RECORD", str(file))
    monkeypatch.setattr(precompile, "build_all", lambda builds, *_: asked.extend(builds) or (1, 0))
    plans = steps(cutegemm.explain(op, *arguments, gpu="H100"))
    assert not file.exists()
    op(*arguments)
    assert [entry.problem for entry in record.read(file)] == [plan.problem for plan in plans]
    precompile.main(["--gpu", "H100", "--from", str(file)])
    assert asked == builds_of(plans)
    assert bool(asked) == (name in IN_CUTE)


@pytest.mark.parametrize("name", IN_CUTE)
def test_strict_makes_a_missing_kernel_an_error(name, monkeypatch):
    def refuse(build, *_):
        raise KernelUnavailableError("there is no compiler.", build)

    op, arguments = call_of(name)
    problem = cutegemm.explain(op, *arguments, gpu="H100").problem
    monkeypatch.setattr(launch, "gpu_of", lambda device: H100)
    monkeypatch.setattr(cache, "ensure", refuse)
    cache.load.cache_clear()
    with pytest.raises(KernelUnavailableError, match=CALLS[name][1][-1]):
        launch.launch_for(problem, torch.device(DEVICE))


def test_precompile_can_name_every_cute_kernel():
    plans = []
    for gpu in ("A100", "RTX4090", "H100", "B200", "RTX5090"):
        plans += [x for name in (*FORMATS, "nvfp4") for x in gemm_plans(name, NAMED[gpu])]
        plans += [x for op in OPS for x in op_plans(op, [*FORMATS, "nvfp4"], NAMED[gpu])]
    in_cute = {name for name in KERNELS if name.startswith("sm")}
    # A plan's builds include those of its steps, such as a quantiser after a Triton GEMM.
    assert {x.kernel for x in plans if x.kernel in [b.name for b in x.builds()]} == in_cute
    assert {plan.problem.op for plan in plans} == set(PROBLEM_TYPES)


def trials_of(op, gpu):
    """One for each kernel and problem."""
    plans = {(plan.kernel, plan.problem): plan for plan in op_plans(op, FORMATS, gpu)}
    return [binding.trial_of(plan) for plan in plans.values()]


@pytest.mark.parametrize("op", OPS)
def test_a_self_check_needs_only_the_builds_of_its_call(op):
    for each in trials_of(op, H100):
        kernel, problem, config, gpu = each
        builds = kernel.builds(problem, config, gpu)
        assert each.family is not None
        assert bool(builds) != kernel.is_fallback
        small = sample(problem).problem
        assert not kernel.refusal(small, gpu)
        assert kernel.builds(small, config, gpu) == builds


@pytest.mark.parametrize("op", OPS)
def test_a_self_check_passes_the_reference_and_fails_a_kernel_that_writes_nothing(op, monkeypatch):
    for problem in {problem.op: problem for problem in OPS[op](["bf16"])}.values():
        reference = KERNELS[f"reference.{problem.op}"]
        idle = type("Idle", (), {"bind": lambda *_: launch.do_nothing, "is_fallback": True})
        verdicts = [
            trial.judge(Trial(kernel, problem, None, CPU), torch.device("cpu"), 20).outcome
            for kernel in (reference, idle())
        ]
        assert verdicts == ["passed", "failed"], problem


@needs_gpu
@pytest.mark.parametrize("op", OPS)
def test_every_kernel_passes_its_self_check(op):
    trials = trials_of(op, CHIP.gpu)
    for each in {x.family or (x.kernel.name, x.problem.op): x for x in trials}.values():
        each.kernel.bind(each.problem, each.config, each.gpu)  # builds outside the time limit
        assert trial.judge(each, torch.device("cuda"), 60) == Verdict("passed"), each
