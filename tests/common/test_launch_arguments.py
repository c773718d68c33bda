"""What a launch hands to TVM-FFI. The compiled library is simulated, so this needs no GPU."""

from types import SimpleNamespace

import pytest
import torch

from cutegemm.common.host import launch
from cutegemm.core.gemm import GemmArgs
from cutegemm.core.gpu import NAMED
from cutegemm.dispatch import binding, choice
from cutegemm.dispatch.scale_range import RangeChecked
from cutegemm.formats.quantized import as_operand
from cutegemm.ops.gemm.ragged import RaggedProduct, check_ragged
from cutegemm.stages import Gate
from cutegemm.tools.cases import check_mm, example

H100 = NAMED["H100"]


@pytest.fixture
def calls(monkeypatch):
    found = []
    library = SimpleNamespace(run=lambda *arguments: found.append(arguments))
    monkeypatch.setattr(launch, "load", lambda build: library)
    return found


def test_the_gradient_of_experts_is_given_its_offsets(calls):
    a, offsets = torch.zeros(64, 256).bfloat16(), torch.tensor([40, 64], dtype=torch.int32)
    product = RaggedProduct(as_operand(a.T), as_operand(a), offsets)
    plan = choice.choose(check_ragged(product).problem, H100)
    binding.bind(plan, forced=True)(GemmArgs(a.new_empty(512, 256), *product[:2], offsets=offsets))
    assert offsets.data_ptr() in calls[0][-1]


def test_the_range_check_reads_only_one_half_of_a_gated_weight(calls):
    a, gate = example("bf16:mxfp4", 4096, 2048, 256, "cpu")
    both = example("bf16:mxfp4", 4096, 4096, 256, "meta")
    problem = check_mm(*both, after=(Gate("swiglu"),)).problem
    plan = next(x for x in choice.plans(problem, H100, "sm90") if x.config.rounded)
    run, distances = binding.bind(plan, forced=True), (4096, 512, 0, 0, 0)
    assert isinstance(run, RangeChecked)
    assert run.takes_half(gate.parts)
    out = a.new_empty(4096, 2048)
    run(GemmArgs(out, as_operand(a), gate.parts, (Gate("swiglu"),), up_offsets=distances))
    assert tuple(calls[0][-1])[-5:] == distances
