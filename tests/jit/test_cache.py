"""The kernel cache. Most tests stand a tiny C library in for a kernel, to be quick."""

import errno
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from itertools import product
from multiprocessing import get_context
from pathlib import Path

import pytest
import torch

import cutegemm
from cutegemm import KernelUnavailableError, doctor, precompile
from cutegemm.core.attention import AttentionArgs
from cutegemm.core.build import torch_cuda
from cutegemm.core.gpu import NAMED
from cutegemm.core.sources import PACKAGE, imported_by
from cutegemm.dispatch import binding, launch, record
from cutegemm.dispatch.launch_cache import clear_caches
from cutegemm.jit import cache, compiler, runtime
from cutegemm.tools.cases import example
from cutegemm.tools.precompile import builds_of, gemm_plans

needs_dsl = pytest.mark.skipif(not find_spec("cutlass"), reason="needs the CuTe DSL")
PLAN = cutegemm.explain(*example("bf16", 8, 512, 512, "meta"), gpu="H100")
(BUILD,) = PLAN.builds()


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("CUTEGEMM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("CUTEGEMM_RECORD", raising=False)
    cache.load.cache_clear()
    binding._warn_once.cache_clear()
    yield tmp_path / "cache"
    cache.load.cache_clear()
    clear_caches()


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """Replaces the compiler. The file that this gives gains a line for each build."""
    log = tmp_path / "builds"

    def compile_library(build, cuda, folder):
        with log.open("a") as file:
            file.write(f"{os.getpid()}\n")
        time.sleep(float(os.environ.get("BUILD_SECONDS", 0)))
        source = b"int __tvm_ffi_run(void) { return 0; }"
        subprocess.run(
            ["cc", "-shared", "-xc", "-", "-o", folder / "k.so"], input=source, check=True
        )
        return folder / "k.so"

    log.touch()
    monkeypatch.setattr(compiler, "compile_library", compile_library)
    monkeypatch.setattr(compiler, "dsl_version", lambda: "0")
    return log


def count(log):
    return len(log.read_text().split())


def test_an_entry_is_built_once_in_a_private_folder(root, builds):
    assert cache.load(BUILD).run() is None
    path = cache.ensure(BUILD, torch_cuda(), root)
    assert (count(builds), path.parent.name, path.suffix) == (1, "sm90.skinny", ".so")
    assert root.stat().st_mode & 0o077 == 0


def test_a_folder_that_others_can_write_to_is_refused_unless_named(root, builds, monkeypatch):
    usual = root / "cutegemm"
    monkeypatch.setenv("CUTEGEMM_CACHE_DIR", str(usual))
    cache.ensure(BUILD, torch_cuda(), usual)
    usual.chmod(0o777)
    cache.load(BUILD)
    assert count(builds) == 1

    cache.load.cache_clear()
    monkeypatch.delenv("CUTEGEMM_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(root))
    with pytest.warns(UserWarning, match="other users can write"):
        cache.load(BUILD)
    assert count(builds) == 2  # what lay there was not loaded


def test_doctor_clears_the_cache_and_nothing_else(root, builds, capsys):
    path = cache.ensure(BUILD, torch_cuda(), root)
    (path.parent / "notes.txt").write_text("mine")
    assert doctor.cache_size().startswith("1 kernels in 0.0 MB")
    doctor.main(["--clear-cache"])
    assert "Removed 1 kernels" in capsys.readouterr().out
    assert [x.name for x in root.rglob("*") if x.is_file()] == ["notes.txt"]


def test_threads_that_want_one_kernel_build_it_once(root, builds, monkeypatch):
    monkeypatch.setenv("BUILD_SECONDS", "0.2")
    with ThreadPoolExecutor(6) as pool:
        assert [each.run() for each in pool.map(cache.load, [BUILD] * 6)] == [None] * 6
    assert count(builds) == 1


@pytest.mark.parametrize("damage", ["truncated", "flipped", "no checksum", "bad checksum"])
def test_a_damaged_entry_is_rebuilt_with_one_warning(root, builds, damage):
    path = cache.ensure(BUILD, torch_cuda(), root)
    code = path.read_bytes()
    if damage == "no checksum":
        path.with_suffix(".json").unlink()
    elif damage == "bad checksum":
        path.with_suffix(".json").write_bytes(b"\xff[")
    else:
        path.write_bytes(code[:-1] + (bytes([code[-1] ^ 1]) if damage == "flipped" else b""))
    with pytest.warns(UserWarning, match="damaged") as warned:
        assert cache.load(BUILD).run() is None
    assert (len(warned), count(builds), cache.is_sound(path)) == (1, 2, True)


@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC], ids=["read-only", "full"])
def test_an_unwritable_cache_serves_from_memory_with_one_warning(root, builds, monkeypatch, code):
    def refuse(path, content):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(Path, "write_bytes", refuse)
    (other,) = cutegemm.explain(*example("fp16", 8, 512, 512, "meta"), gpu="H100").builds()
    with pytest.warns(UserWarning, match="CUTEGEMM_CACHE_DIR") as warned:
        assert (cache.load(BUILD).run(), cache.load(other).run()) == (None, None)
    assert len(warned) == 1
    assert not list(root.rglob("*.so"))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_eight_processes_build_once_and_outlive_a_killed_builder(root, builds, monkeypatch):
    def start(seconds):
        monkeypatch.setenv("BUILD_SECONDS", str(seconds))
        process = get_context("fork").Process(target=cache.ensure, args=(BUILD, 13, root))
        process.start()
        return process

    victim = start(60)
    while not count(builds) and victim.is_alive():
        time.sleep(0.01)
    others = [start(0.2) for _ in range(7)]
    victim.kill()
    for process in others:
        process.join(60)
    assert [process.exitcode for process in others] == [0] * 7
    assert count(builds) == 2  # the killed one, and one more
    assert cache.is_sound(root / BUILD.path(13))


def test_a_missing_compiler_is_an_error_if_strict_and_else_one_warning(root, monkeypatch):
    monkeypatch.setitem(sys.modules, "cutlass", None)
    with pytest.raises(KernelUnavailableError, match=r"cutegemm\.precompile"):
        binding.bind(PLAN, forced=False)
    monkeypatch.delenv("CUTEGEMM_STRICT")
    with pytest.raises(KernelUnavailableError):
        binding.bind(PLAN, forced=True)
    with pytest.warns(UserWarning, match="Triton") as warned:
        launches = [binding.bind(PLAN, forced=False) for _ in range(2)]
    assert len(warned) == 1
    assert launches[1].__module__ == "cutegemm.triton_fallback.host"


def test_a_missing_attention_kernel_is_looked_for_once(root, monkeypatch):
    def launch_for_length(length):
        x = torch.empty(1, length, 1, 128, dtype=torch.float16)
        return launch.launch_like(AttentionArgs(x, x, x, x, 1.0, False, None, False, None, None))

    searches = []
    monkeypatch.setattr(shutil, "which", lambda name: None)
    monkeypatch.setattr(cache, "check_private", lambda *paths: searches.append(paths))
    monkeypatch.setattr(launch, "gpu_of", lambda device: NAMED["H100"])
    clear_caches()
    with pytest.raises(KernelUnavailableError):
        launch_for_length(1)
    searches.clear()
    monkeypatch.delenv("CUTEGEMM_STRICT")
    with pytest.warns(UserWarning, match="Triton"):
        modules = [launch_for_length(length).__module__ for length in (1, 2, 3)]
    assert modules == ["cutegemm.triton_fallback.host"] * 3
    assert len(searches) == 1


@pytest.mark.parametrize(
    ("built_for", "driver", "fix"),
    [("12.6", (13, 0), "Install one for CUDA 12.8"), ("12.8", (12, 4), "Install driver 570")],
)
def test_an_old_cuda_gets_triton_before_any_library_loads(
    root, builds, monkeypatch, built_for, driver, fix
):
    monkeypatch.setattr(torch.version, "cuda", built_for)
    monkeypatch.setattr(runtime, "driver_cuda", lambda: driver)
    monkeypatch.delenv("CUTEGEMM_STRICT")
    with pytest.warns(UserWarning, match=fix):
        assert binding.bind(PLAN, forced=False).__module__ == "cutegemm.triton_fallback.host"
    assert count(builds) == 0
    assert fix in doctor.surroundings(NAMED["H100"])["CuTe kernels cannot run"]


def test_a_missing_linker_is_named(root, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name: None)
    with pytest.raises(KernelUnavailableError, match="Install gcc"):
        cache.load(BUILD)
    assert "Install gcc" in doctor.surroundings(NAMED["H100"])["C compiler"]


def test_keys_follow_the_source_that_can_shape_a_kernel_and_not_its_place(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "cutegemm")
    program = """if True:
        import cutegemm
        from cutegemm.dispatch import binding
        from cutegemm.tools.cases import example
        plan = cutegemm.explain(*example("bf16", 8, 512, 512, "meta"), gpu="H100")
        print(cutegemm.__file__, plan.builds()[0].path(13), binding.trial_of(plan).path)
    """

    def keys():
        command = [sys.executable, "-c", program]
        file, *paths = subprocess.check_output(command, cwd=tmp_path, text=True).split()
        assert file.startswith(str(tmp_path))
        return paths

    seen = [keys()]
    assert seen[0][0] == str(BUILD.path(13)) != str(BUILD.path(12))
    for name in ("common/host/spec.py", "formats/numeric.py", "hf/export.py", "nn/linear.py"):
        with (tmp_path / "cutegemm" / name).open("a") as file:
            file.write("CONSTANT = 64\n")
        seen.append(keys())
    assert len({key for pair in seen[:3] for key in pair}) == 6
    assert seen[2] == seen[3] == seen[4]


def test_the_imports_that_are_found_are_those_that_python_sees():
    graph = pytest.importorskip("grimp").build_graph("cutegemm", cache_dir=None)
    for module in graph.modules:
        upstream, waiting = set(), [module]
        while waiting:
            upstream.add(name := waiting.pop())
            waiting += graph.find_modules_directly_imported_by(name) - upstream
        assert upstream <= imported_by(module), module


@pytest.mark.parametrize(
    ("installed", "is_rebuilt"), [("0.1.17", False), ("0.1.15", True), ("0.2.16", True)]
)
def test_an_entry_is_rebuilt_for_an_older_tvm_ffi_or_another_abi(
    root, builds, monkeypatch, installed, is_rebuilt
):
    for version in ("0.1.16", installed, installed):
        monkeypatch.setattr(cache.tvm_ffi, "__version__", version)
        cache.ensure(BUILD, torch_cuda(), root)
    assert count(builds) == 1 + is_rebuilt


def test_an_entry_outlives_its_dsl_and_a_verdict_follows_the_entry(root, builds, monkeypatch):
    path, verdict = cache.ensure(BUILD, torch_cuda(), root), binding.trial_of(PLAN).path
    for version in (None, "1"):
        monkeypatch.setattr(compiler, "dsl_version", lambda version=version: version)
        cache.ensure(BUILD, torch_cuda(), root)
        assert (count(builds), binding.trial_of(PLAN).path) == (1, verdict)
    path.unlink()
    cache.ensure(BUILD, torch_cuda(), root)
    assert binding.trial_of(PLAN).path != verdict


def test_an_entry_that_needs_a_newer_tvm_ffi_and_cannot_be_rebuilt(root, builds, monkeypatch):
    def refuse(build, cuda, folder):
        raise KernelUnavailableError("the CuTe DSL is not installed.", build)

    cache.ensure(BUILD, torch_cuda(), root)
    needed = cache.tvm_ffi.__version__
    monkeypatch.setattr(cache.tvm_ffi, "__version__", "0.1.0")
    monkeypatch.setattr(compiler, "compile_library", refuse)
    with pytest.raises(KernelUnavailableError, match=f"needs apache-tvm-ffi {needed}, and the"):
        cache.load(BUILD)


@needs_dsl
def test_precompile_builds_what_a_run_recorded(root, tmp_path, monkeypatch, capsys):
    calls = tmp_path / "calls.jsonl"
    cases = [example("fp8_block", 3, 136, 640, "cpu"), example("nvfp4", 5, 136, 640, "meta")]
    monkeypatch.setenv("CUTEGEMM_RECORD", str(calls))
    for operands in cases * 2:
        cutegemm.mm(*operands)
    assert len(calls.read_text().splitlines()) == 2
    plans = [cutegemm.explain(*operands, gpu="H100") for operands in cases]
    assert [entry.problem for entry in record.read(calls)] == [plan.problem for plan in plans]

    for summary in ("3 kernels built and 0", "0 kernels built and 3"):
        precompile.main(["--gpu", "H100", "--from", str(calls)])
        assert summary in capsys.readouterr().out
    monkeypatch.setitem(sys.modules, "cutlass", None)
    for build in (build for plan in plans for build in plan.builds()):
        path = root / build.path(torch_cuda())
        assert cache.ensure(build, torch_cuda(), root) == path
        assert b"libcudart" not in subprocess.check_output(["readelf", "-d", path])


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_refused_call_is_not_recorded(tmp_path, monkeypatch, device):
    monkeypatch.setenv("CUTEGEMM_RECORD", str(tmp_path / "calls.jsonl"))
    a, b = example("bf16", 3, 16, 32, device)
    offsets = torch.tensor([3], dtype=torch.int32, device=device)
    with pytest.raises(ValueError, match="Unknown kernel"):
        cutegemm.mm(a, b, kernel="sm9O")
    with pytest.raises(ValueError, match="Unknown kernel"):
        cutegemm.grouped_mm(a, b[None], offsets, kernel="sm9O")
    assert not (tmp_path / "calls.jsonl").exists()


@pytest.mark.parametrize("gpu", ["H100", "A100", "B200", "RTX5090"])
@pytest.mark.parametrize("formats", ["bf16", "fp8_block", "mxfp8", "bf16:mxfp4", "bf16:nvfp4"])
def test_precompile_and_doctor_cover_every_shape(formats, gpu):
    plans = gemm_plans(formats, NAMED[gpu])
    built, checked = set(builds_of(plans)), {trial.family for trial in doctor.trials(plans)}
    layers = (576, 1024), (896, 7168), (2880, 2880), (8192, 28672), (512, 96)
    for m, (n, k) in product((1, 77, 9000), layers):
        plan = cutegemm.explain(*example(formats, m, n, k, "meta"), gpu=gpu)
        assert set(plan.builds()) <= built
        assert binding.trial_of(plan).family in checked


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--gpu", "H10"], "H100, H200"),
        (["--gpu", "H100", "--formats", "fp9"], "Unknown format 'fp9'"),
        (["--gpu", "H100", "--formats", "fp8:bf16"], "no legal pair"),
        (["--gpu", "H100", "--from", __file__], "line 1, is not a recorded call"),
        (["--gpu", "H100", "--from", "nowhere"], "No such file"),
    ],
)
def test_precompile_refuses(root, capsys, arguments, message):
    with pytest.raises(SystemExit, match="1"):
        precompile.main(arguments)
    assert message in capsys.readouterr().err
