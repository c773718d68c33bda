"""Where `tune` gets its shapes, seen through `--dry-run`."""

import json

import pytest
import torch

import cutegemm
from cutegemm import tune
from cutegemm.tools.cases import example

HEADER = "M,N,K,format_a,format_b,out_dtype,bias"
TWO = ["16,4096,7168,bf16,bf16,bfloat16,False", "1024,896,512,bf16,bf16,bfloat16,False"]


@pytest.fixture
def dry_run(tmp_path, capsys):
    def run(content, *flags, source="--shapes"):
        path = tmp_path / "input"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        tune.main([source, str(path), "--dry-run", *flags])
        run.printed = capsys.readouterr()
        header, *rows = run.printed.out.splitlines()
        assert header.removesuffix(",options") == HEADER
        return rows

    return run


@pytest.mark.parametrize(
    "content",
    [
        "M,N,K\n16,4096,7168\n1024,896,512",
        "\ufeffk;n;m\r\n7168;4096;16\r\n\r\n;;\r\n512;896;1024\r\n",
        "Our shapes, March\n\nM\tN\tK\tnote\n16\t4096\t7168\tdecode\n1024\t896\t512\t\n",
        ' m , "N" , k ,\r16 , "4,096" , 7 168,\r1024.0,896,512\r',
        'M,N,K,note\n1.6E+01,4096,7168,"two\nlines"\n1.02400e3,896,512,3" disk\n',
        "M;N;K\n16;4.096;7.168,00\n1024,0;896;512\n",
        "M,N,K\n16,4096,7168\n# 32,4096,7168\nM,N,K\n16,4096,7168\n1024,896,512\n",
        "M\tN\tK\n16\t4096\t7168\n1024\t896\t512\n".encode("utf-16"),
        "Größen\nM,N,K\n16,4096,7168\n1024,896,512\n".encode("cp1252"),
        ",M,N,K,Out Dtype,Format-A\n0,16,4096,7168,BF16,bfloat16\n1,1024,896,512,,\n",
    ],
)
def test_files_as_people_save_them(dry_run, content):
    assert dry_run(content) == TWO
    assert "taking bf16" in dry_run.printed.err


def test_formats_fill_only_the_gaps_and_the_output_reads_back(dry_run):
    content = (
        "M,N,K,format_a,format_b,bias,options\n1,128,256,,,yes\n2,64,64,fp16,fp16,,b_row_major\n"
    )
    rows = dry_run(content, "--formats", "fp8_block,bf16:nvfp4")
    assert rows == [
        "1,128,256,fp8_group,fp8_block,bfloat16,True,",
        "1,128,256,bf16,nvfp4,bfloat16,True,",
        "2,64,64,fp16,fp16,float16,False,b_row_major",
    ]
    assert dry_run(dry_run.printed.out) == rows


def test_aiter_files(dry_run):
    assert dry_run(
        "M,N,K,bias,dtype,outdtype,scaleAB,bpreshuffle\n"
        "1,64,128,True,torch.bfloat16,torch.float32,False,False\n"
        "2,64,128,False,torch.float8_e4m3fnuz,torch.bfloat16,True,True\n"
    ) == ["1,64,128,bf16,bf16,float32,True", "2,64,128,fp8_row,fp8_row,bfloat16,False"]
    assert dry_run("M,N,K,q_dtype_w\n3,64,128,torch.int8\n") == [
        "3,64,128,int8_row,int8_row,bfloat16,False"
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("M,N,K\n1,2,3\n\n4,five,6\n", "line 4: N is 'five'"),
        ("M,N,K\n#VALUE!,8,8\n1,8,8", "line 2: M is '#VALUE!'"),
        ("M,N,K\n4.10E+03,8,8\n", "may have been rounded"),
        ('M,N,K,note\n1,8,8,"open\n2,8,8,\n', "line 2: a quote is never closed"),
        ("M,N,K\n0,8,8\n", "line 2: M is '0'"),
        ("M,N,K\n1.5,8,8\n", "line 2: M is '1.5'"),
        ("M;N;K\n1.000;8;8\n", "thousands or a decimal"),
        ("M,N,K\n8,8\n", "line 2: K is ''"),
        ("M,N,K\n1,4,096,7168\n", "line 2: the cell '7168' has no column"),
        ("M,N,K,m\n1,2,3,4\n", "line 1: the column 'M' is there twice"),
        ("M,N,K,bias\n1,8,8,maybe\n", "line 2: bias is 'maybe'"),
        ("M,N,K,format_b\n1,8,8,fp7\n", "line 2: format_b is 'fp7'"),
        ("M,N,K,format_b\n1,8,100,nvfp4\n", "line 2: nvfp4 needs K to be a multiple of 16"),
        ("M,N,K,format_a,format_b\n1,8,8,int8_row,fp8_row\n", "line 2: a is int8_row"),
        ("B,M,N,K\n16,1,8,8\n", "line 2: B is '16'"),
        ("16,4096,7168\n", "line 1 is '16,4096,7168'"),
        ("M,N,K\n", "holds no shapes"),
        (b"PK\x03\x04\x00\x00\xff", "no header"),
        pytest.param("M,N,K\n" + "x,1,1\n" * 100_001, "over 100,000 rows", id="too long"),
    ],
)
def test_errors_name_the_line_and_quote_the_cell(dry_run, capsys, content, message):
    with pytest.raises(SystemExit, match="1"):
        dry_run(content)
    printed = capsys.readouterr()
    assert message in printed.err
    assert not printed.out


def test_shards_cover_every_shape_once_counted_from_0_or_1(dry_run):
    content = "M,N,K\n" + "".join(f"{m},64,64\n" for m in range(1, 11))
    for numbers in (range(3), range(1, 4)):
        parts = [row for i in numbers for row in dry_run(content, "--shard", f"{i}/3")]
        assert sorted(parts) == sorted(dry_run(content))


def test_a_recorded_run(dry_run, tmp_path, monkeypatch):
    monkeypatch.setenv("CUTEGEMM_RECORD", str(tmp_path / "calls"))
    a, b = example("fp8_row", 37, 264, 384, "meta")
    cutegemm.mm(a, b, bias=torch.empty(264, device="meta"), accumulate="fast")
    cutegemm.mm(a[:0], b)
    cutegemm.mm(torch.empty(2, 19, 72, device="meta"), torch.empty(72, 40, device="meta"))
    assert dry_run((tmp_path / "calls").read_bytes(), source="--from") == [
        "37,264,384,fp8_row,fp8_row,bfloat16,True,fast_sums",
        "38,40,72,fp32,fp32,float32,False,b_row_major",
    ]


LLAMA = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64}
LLAMA |= {"num_key_value_heads": 8, "torch_dtype": "bfloat16"}
DEEPSEEK = {"hidden_size": 7168, "intermediate_size": 18432, "num_attention_heads": 128}
DEEPSEEK |= {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128}
DEEPSEEK |= {"qk_rope_head_dim": 64, "v_head_dim": 128, "moe_intermediate_size": 2048}
DEEPSEEK |= {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
GPT2 = {"model_type": "gpt2", "n_embd": 768, "n_head": 12, "n_inner": None}


@pytest.mark.parametrize(
    ("config", "flags", "layers", "rest"),
    [
        (LLAMA, "", "10240,8192 8192,8192 57344,8192 8192,28672", "bf16,bfloat16,False"),
        ({"text_config": LLAMA}, "--tp 16", "768,8192 8192,512 3584,8192 8192,1792", "False"),
        (LLAMA, "--unfused", "8192,8192 1024,8192 28672,8192 8192,28672", "False"),
        (
            DEEPSEEK,
            "--tp 8",
            "2112,7168 3072,1536 4096,512 7168,2048 4608,7168 7168,2304 512,7168 7168,256",
            "fp8_group,fp8_block,bfloat16,False",
        ),
        (GPT2, "", "2304,768 768,768 3072,768 768,3072", "True"),
    ],
)
def test_a_model(dry_run, config, flags, layers, rest):
    rows = dry_run(json.dumps(config), "--m", "7", *flags.split(), source="--model")
    assert [",".join(row.split(",")[1:3]) for row in rows] == layers.split()
    assert all(row.startswith("7,") and row.endswith(rest) for row in rows)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (json.dumps(LLAMA), "does not divide the 64 heads"),
        ("{}", "hidden_size"),
        ("[", "config"),
        *(
            (json.dumps(LLAMA | {key: [3]}), f"{key} is ")
            for key in ("hidden_size", "model_type", "text_config", "quantization_config")
        ),
    ],
)
def test_a_model_that_cannot_be_read(dry_run, capsys, content, message):
    with pytest.raises(SystemExit, match="1"):
        dry_run(content, "--tp", "3", source="--model")
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("name", ["qwen3_next", "qwen3_5_text", "mamba2"])
def test_every_linear_layer_of_a_model_with_linear_attention(dry_run, name):
    transformers = pytest.importorskip("transformers", "5.17")
    config = transformers.AutoConfig.for_model(name, num_hidden_layers=4)
    with torch.device("meta"):
        blocks = transformers.AutoModel.from_config(config).layers
    linear = {x.weight.shape for x in blocks.modules() if isinstance(x, torch.nn.Linear)}
    rows = dry_run(config.to_json_string(), "--m", "7", "--unfused", source="--model")
    found = {tuple(map(int, row.split(",")[1:3])) for row in rows}
    assert {shape for shape in linear if shape[0] > 1} <= found


def test_what_is_left_out_gets_a_note(dry_run):
    dry_run(json.dumps(LLAMA | {"vision_config": {"depth": 2}}), source="--model")
    assert "leaving out the layers of the vision_config" in dry_run.printed.err
    assert len(dry_run("id,M,N,K\n#1,16,256,512\n# a remark\n2,8,256,512\n")) == 1
    assert dry_run.printed.err.count("skipping a shape") == 1
    assert "line 2: skipping" in dry_run.printed.err


def test_the_dense_layers_of_llama_4(dry_run):
    pytest.importorskip("transformers", "5.17")
    text = {"model_type": "llama4_text", "interleave_moe_layer_step": 2, "num_hidden_layers": 2}
    config = {"model_type": "llama4", "text_config": text}
    rows = dry_run(json.dumps(config), "--m", "7", "--tp", "2", source="--model")
    found = {tuple(map(int, row.split(",")[1:3])) for row in rows}
    assert {(16384, 5120), (5120, 8192), (8192, 5120), (5120, 4096)} <= found
