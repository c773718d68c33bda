"""Tensor parallelism, FSDP2 and distributed checkpoints, on CPU processes against one."""

from copy import deepcopy
from itertools import product

import pytest
import torch
import torch.distributed.checkpoint as dcp
from exact import relative_error
from ranks import leave_process_group
from torch import distributed, nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import cutegemm
from cutegemm.nn import QuantizedWeight

FORMATS = [
    *({"format": name} for name in ("fp8_block", "fp8_row", "fp8_tensor", "nvfp4", "mxfp4")),
    {"format": "int4_group", "symmetric": False},
]
X = torch.randn(6, 256, generator=torch.Generator().manual_seed(0)).bfloat16()


def mlp(seed=0, inner=512, outer=320):
    """Half of 320 rows ends inside a block."""
    torch.manual_seed(seed)
    layers = nn.Linear(256, inner), nn.ReLU(), nn.Linear(inner, outer)
    return nn.Sequential(*layers).bfloat16()


def quantized(options, seed=0, **sizes):
    return cutegemm.quantize_model(mlp(seed, **sizes), activations=None, **options)


def results(model):
    """The output, and the gradients of the input and of what trains."""
    x = X.clone().requires_grad_()
    (y := model(x)).float().square().sum().backward()
    found = [y.detach(), x.grad, *(p.grad for p in model.parameters() if p.requires_grad)]
    model.zero_grad()
    return [getattr(each, "full_tensor", each.detach)() for each in found]


def assert_same(model, whole, tolerance=0.0):
    for ours, theirs in zip(results(model), results(whole), strict=True):
        assert relative_error(ours, theirs.double()) <= tolerance


def assert_holds_a_share(model, whole, ranks):
    assert all(isinstance(model[i].weight.to_local(), QuantizedWeight) for i in (0, 2))
    ours, theirs = cutegemm.summary(model), cutegemm.summary(whole)
    assert ours.formats == theirs.formats
    assert ours.nbytes < 1.1 * theirs.nbytes / ranks


def assert_same_state(model, whole):
    state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    torch.testing.assert_close(state, dict(whole.state_dict()), rtol=0, atol=0)


def parallel(model, mesh, **options):
    return parallelize_module(
        model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()}, **options
    )


def sharded(model, mesh, **options):
    for module in (model[0], model):
        fully_shard(module, mesh=mesh, **options)
    return model


def tensor_parallelism(mesh, folder):
    for options, is_first in product(FORMATS, (True, False)):
        whole = quantized(options)
        if is_first:  # as for a plain model, the first rank's weights are the ones that count
            model = parallel(quantized(options, seed=distributed.get_rank()), mesh)
        else:
            model = cutegemm.quantize_model(parallel(mlp(), mesh), activations=None, **options)
        assert_holds_a_share(model, whole, 2)
        assert_same(model, whole, 0.005)
        assert_same_state(model, whole)
    assert_same(cutegemm.dequantize_model(model), cutegemm.dequantize_model(whole), 0.005)

    whole = cutegemm.quantize_model(mlp(), "fp8_block")
    assert_same(parallel(deepcopy(whole), mesh, src_data_rank=None), whole, 0.005)
    for recipe in True, "mxfp8":
        whole = cutegemm.quantize_model(mlp(), fp8_training=recipe)
        assert_same(parallel(deepcopy(whole), mesh), whole, 0.02)
        assert_same(
            cutegemm.quantize_model(parallel(mlp(), mesh), fp8_training=recipe), whole, 0.02
        )

    cut = quantized(FORMATS[0], inner=320)
    column = parallelize_module(deepcopy(cut), mesh, {"2": ColwiseParallel(output_layouts=None)})
    assert column(X).shape == (6, 160)
    assert torch.equal(column(X), cut(X).chunk(2, 1)[distributed.get_rank()])
    with pytest.raises(ValueError, match="do not make 2 equal shards of whole blocks"):
        parallel(cut, mesh)
    model = parallel(mlp(inner=320), mesh)
    with pytest.raises(ValueError, match="do not make 2 equal shards of whole blocks"):
        cutegemm.quantize_model(model, "fp8_block")
    assert type(model[0]) is nn.Linear

    layer, values = quantized(FORMATS[0])[0], torch.ones(512, 256, dtype=torch.bfloat16)
    layer.weight = nn.Parameter(distribute_tensor(values, mesh, [Shard(0)]))
    assert torch.equal(layer.weight.full_tensor(), values)


def fsdp(mesh, folder):
    ranks = mesh.size()
    for number, options in enumerate(FORMATS):
        whole, model = quantized(options), sharded(quantized(options), mesh)
        assert_holds_a_share(model, whole, ranks)
        for _ in range(2):
            assert_same(model, whole, 0.005)
        assert_holds_a_share(model, whole, ranks)
        assert_same_state(model, whole)
        path = folder / str(number)
        if ranks == 2:
            dcp.save(get_model_state_dict(model), checkpoint_id=path)
        with torch.device("meta"):
            resumed = sharded(quantized(options), mesh)
        dcp.load(state := get_model_state_dict(resumed.to_empty(device="cpu")), checkpoint_id=path)
        set_model_state_dict(resumed, state)
        assert_same(resumed, whole, 0.005)
        other = quantized(options, seed=1)
        set_model_state_dict(
            model, other.state_dict(), options=StateDictOptions(full_state_dict=True)
        )
        assert_same(model, other, 0.005)
    with pytest.raises(ValueError, match="same format and shape"):
        model.load_state_dict(quantized(FORMATS[0]).state_dict())

    wide = cutegemm.quantize_model(mlp().float(), "fp8_block")
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    assert torch.equal(sharded(deepcopy(wide), mesh, mp_policy=policy)(X), wide.bfloat16()(X))


def both(mesh, folder):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    for options in FORMATS[0], FORMATS[-1]:
        whole, model = quantized(options), quantized(options, seed=1)
        sharded(parallel(model, mesh["tp"]), mesh["dp"]).load_state_dict(
            whole.state_dict() | {k: x for k, x in model.state_dict().items() if "bias" in k}
        )
        for i in 0, 2:
            whole[i].bias.data = model[i].bias.full_tensor().detach()
        assert_holds_a_share(model, whole, 4)
        assert_same(model, whole, 0.005)
        assert_same_state(model, whole)


def on_one_rank(rank, ranks, folder, cases):
    store = (folder / f"store{ranks}").as_uri()
    distributed.init_process_group("gloo", store, rank=rank, world_size=ranks)
    for case in cases:
        case(init_device_mesh("cpu", (ranks,)), folder)
    leave_process_group()


def run(ranks, folder, *cases):
    torch.multiprocessing.spawn(on_one_rank, (ranks, folder, cases), ranks)


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def test_tensor_parallelism_in_either_order(tmp_path):
    run(2, tmp_path, tensor_parallelism)


def test_fsdp2_resumes_at_another_number_of_ranks(tmp_path):
    run(2, tmp_path, fsdp)
    run(3, tmp_path, fsdp)
    run(1, tmp_path, fsdp)
    for number, options in enumerate(FORMATS):
        model = quantized(options, seed=1)
        dcp.load(state := model.state_dict(), checkpoint_id=tmp_path / str(number), no_dist=True)
        model.load_state_dict(state)
        assert_same(model, quantized(options))


def test_fsdp2_over_tensor_parallelism(tmp_path):
    run(4, tmp_path, both)
