"""Tensors on `cuda:1` while `cuda:0` is current. There is no second GPU, so it is simulated."""

from contextlib import contextmanager

import pytest
import torch
from torch._subclasses import FakeTensorMode
from triton.runtime.jit import JITFunction

import cutegemm
from cutegemm.core import gpu as gpus
from cutegemm.dispatch import launch_cache
from cutegemm.dispatch.launch_cache import clear_caches

pytestmark = pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor")


@pytest.fixture
def launches(monkeypatch):
    """Gains the current device and the one last probed, at each Triton launch."""
    current, probed, found = [0], [1], []  # a kernel that needs no probe makes none

    @contextmanager
    def device_of(x):
        current.append(x.device.index)
        yield
        current.pop()

    monkeypatch.setenv("CUTEGEMM_SELF_CHECK", "0")  # it would need a real GPU
    monkeypatch.setattr(torch.cuda, "device_of", device_of)
    monkeypatch.setattr(gpus, "_probe", lambda index: probed.append(index) or gpus.NAMED["MI300X"])
    monkeypatch.setattr(
        JITFunction, "run", lambda *_, **__: found.append((current[-1], probed[-1]))
    )
    # Fake tensors stand in for real ones here, so they must reach the kernels.
    monkeypatch.setattr(launch_cache, "is_plain", lambda values: True)
    monkeypatch.setattr(launch_cache, "_layout", lambda inputs: None)
    monkeypatch.setattr(launch_cache, "_check_memory", lambda inputs: None)
    clear_caches()
    with FakeTensorMode():
        yield found
    clear_caches()


def on(index, *shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device=f"cuda:{index}")


CALLS = {
    "mm": lambda i: cutegemm.mm(on(1, 8, 64), on(i, 64, 64)),
    "conv": lambda i: cutegemm.causal_conv1d(on(1, 1, 8, 64), on(i, 8, 4)),
    "attention": lambda i: cutegemm.attention(on(1, 1, 8, 1, 64), *[on(i, 1, 8, 1, 64)] * 2),
    "decode": lambda i: cutegemm.decode_attention(
        *[on(1, 1, 1, 1, 64)] * 3, on(i, 1, dtype=torch.int32)
    ),
}


@pytest.mark.skipif(torch.cuda.is_available(), reason="a real driver would refuse cuda:1")
@pytest.mark.parametrize("name", CALLS)
def test_a_call_runs_where_its_tensors_are_and_mixed_devices_are_an_error(name, launches):
    assert CALLS[name](1).device == torch.device("cuda:1")
    assert set(launches) == {(1, 1)}
    with pytest.raises(ValueError, match=r"is on cuda:0 but .* is on cuda:1"):
        CALLS[name](0)
