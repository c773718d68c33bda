"""Tuned tables: their files, and how dispatch reads them."""

import warnings

import pytest
import torch

import cutegemm
from cutegemm import tune
from cutegemm.core.gpu import NAMED
from cutegemm.dispatch import choice, table
from cutegemm.dispatch.registry import KERNELS
from cutegemm.dispatch.shape import Shape
from cutegemm.dispatch.table import Key, Row
from cutegemm.tools.cases import example, problem_of

N, K = 1152, 2304
WIDE = "sm90.persistent", "128x192x64"
VERSION_1 = """\
version,arch,sms,M,N,K,format_a,format_b,out_dtype,bias,options,kernel,config,us,tflops,\
gb_per_s,error,verdict,default_us,torch_us
1,sm90,132,64,1152,2304,bf16,bf16,bfloat16,False,,sm90.persistent,128x192x64,9.10,37,640,\
0.002,improved,9.9,
"""


def row(m, plan=WIDE, n=N, sms=132, **figures):
    return Row.make(Key("sm90", sms, Shape(m, n, K)), *plan, **figures)


def explain(m, n=N, k=K, **options):
    return cutegemm.explain(*example("bf16", m, n, k, "meta"), gpu="H100", **options)


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("CUTEGEMM_TUNED", str(tmp_path / "tuned.csv"))
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield tmp_path / "tuned.csv"


def test_the_exact_m_then_its_bucket_then_the_cost_model(path):
    path.write_text(VERSION_1)
    table.update(path, [row(56, ("sm90.persistent", "128x80x64"))])
    for m, config, source in [
        (64, "128x192x64", f"your table, {path}"),
        (57, "128x192x64", f"your table, {path}, from its row for M=64"),
        (49, "128x80x64", f"your table, {path}, from its row for M=56"),
    ]:
        assert (str(explain(m).config), explain(m).source) == (config, source)
        assert source in str(explain(m))
    bias = torch.empty(N, device="meta")
    others = explain(48), explain(65), explain(64, bias=bias), explain(64, batch_invariant=True)
    assert {plan.source for plan in others} == {"the cost model"}
    assert explain(64, kernel="sm90.skinny").kernel == "sm90.skinny"


def test_a_users_row_comes_before_a_shipped_one(path):
    table.update(path, [])
    assert explain(64, 896, 7168).source == "the shipped table"
    table.update(path, [Row.make(Key("sm90", 132, Shape(64, 896, 7168)), *WIDE)])
    assert explain(64, 896, 7168).source.startswith("your table")


def test_a_row_that_kept_the_default_speaks_only_for_its_own_m(path):
    table.update(path, [row(64, verdict="default")])
    assert (explain(64).source, explain(60).source) == (f"your table, {path}", "the cost model")


def test_a_row_that_cannot_serve_is_skipped_in_silence(path, monkeypatch):
    table.update(path, [row(64)])
    a, b = example("bf16", 64, N, K + 8, "meta")
    unreadable = a[:, 1 : K + 1], b[:K]  # and no copy helps with an output that is column-major
    out = torch.empty(N, 64, dtype=a.dtype, device="meta").T
    assert cutegemm.explain(*unreadable, out=out, gpu="H100").kernel == "triton_fallback.gemm"

    kernel = type(KERNELS[WIDE[0]])
    usual = kernel.named
    monkeypatch.setattr(kernel, "named", lambda *x: usual(*x) if x[1].m == 64 else [])
    assert (explain(64).source, explain(60).source) == (f"your table, {path}", "the cost model")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (",132,", ",114,", "for sm90 with 114 SMs"),
        ("128x192x64", "128x8x64", "no longer exist"),
        ("sm90.persistent", "sm90.gone", "no longer exist"),
        ("\n1,", "\n2,", "newer cutegemm"),
        (",64,", ",sixty,", "line 2"),
        (None, None, "cannot be read"),
    ],
)
def test_an_unusable_table_gives_one_warning_then_the_default(path, old, new, message):
    if old:
        path.write_text(VERSION_1.replace(old, new))
    with pytest.warns(UserWarning, match=message) as caught:
        plans = [explain(m) for m in (60, 64, 64)]
    assert len(caught) == 1
    assert plans[-1] == choice.plans(plans[-1].problem, NAMED["H100"])[0]


def test_an_update_sorts_and_leaves_other_rows_as_they_were(path):
    header, line = VERSION_1.splitlines()
    path.write_text(f"{header},remark\n{line},mine\n")
    table.update(path, [row(512), row(8, us=1.0), row(99, n=128)])
    table.update(path, [row(8, us=2.0)])
    assert f"{line},mine" in path.read_text().splitlines()
    rows = table.read(path)
    assert [r.key.shape[:2] for r in rows] == [(99, 128), (8, N), (64, N), (512, N)]
    assert rows[1].figure("us") == 2


def test_a_failed_update_loses_nothing(path, monkeypatch):
    path.write_text("M,N,K\n1,2,3\n")
    with pytest.raises(ValueError, match="no header has the columns version"):
        table.update(path, [row(8)])
    assert path.read_text() == "M,N,K\n1,2,3\n"

    def fill_the_disk(self, content):
        self.write_text("half")
        raise OSError("No space left")

    path.write_text(VERSION_1)
    monkeypatch.setattr(type(path), "write_bytes", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        table.update(path, [row(8)])
    assert path.read_text() == VERSION_1


def test_merge(path, tmp_path):
    table.update(tmp_path / "a", [row(8), row(16, us=1.0)])
    table.update(tmp_path / "b", [row(16, us=2.0), row(16, sms=114)])
    tune.main(["--merge", str(tmp_path / "a"), str(tmp_path / "b")])
    found = [(r.key.shape.m, r.key.sms, r.figure("us")) for r in table.read(path)]
    assert found == [(8, 132, None), (16, 114, None), (16, 132, 2)]


def test_check_finds_collisions_and_invalid_configs(path, capsys):
    line = VERSION_1.splitlines()[1]
    bad = [line, line.replace(",64,", ",8,").replace("192x", "8x"), line.replace("bf16,bf", "x,bf")]
    path.write_text(VERSION_1 + "\n".join(bad))
    with pytest.raises(SystemExit, match="1"):
        tune.main(["--check", str(path)])
    errors = capsys.readouterr().err.splitlines()
    wanted = "line 3: its key collides with that of line 2", "line 4: sm90.persistent has no", "5:"
    assert all(part in error for part, error in zip(wanted, errors, strict=True))


def test_the_shipped_tables_pass_the_check(capsys):
    tune.main(["--check"])
    assert "sm90.csv" in capsys.readouterr().out


@pytest.mark.parametrize(
    "shape",
    [
        Shape(5, 64, 256, "fp8_group", "fp8_block", "float32", True, "group64"),
        Shape(5, 64, 256, "fp16", "fp16", "float16", False, "a_column_major b_row_major fp16_sums"),
        Shape(1, 64, 256, "bf16", "mxfp4"),
    ],
    ids=str,
)
def test_the_call_that_is_tuned_has_the_key_that_was_asked_for(shape):
    assert Shape.of(problem_of(shape)) == shape


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.replace(",", ";").replace("9.10", "9,10").replace("False", "FALSE"),
        lambda text: text.replace("version,arch", "Version, ARCH").replace("M,N,K", "m,n,k"),
        lambda text: "\ufeff \r\n" + text.replace("\n", ",,\r\n   \r\n,,,\r\n"),
        lambda text: text.replace(",", "\t").encode("utf-16"),
    ],
)
def test_a_table_that_a_spreadsheet_saved(resave, path):
    content = resave(VERSION_1)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    assert (explain(64).kernel, str(explain(64).config)) == WIDE
    table.update(path, [row(8)])
    assert [each.figure("us") for each in table.read(path)] == [None, 9.1]
