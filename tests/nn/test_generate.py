"""`cutegemm.generate` gives what `model.generate` gives."""

import gc
import sys
import weakref
from copy import deepcopy
from functools import partial

import pytest
import torch
from decoders import FAMILIES, PADDING, PROMPT, decoder, in_fp32
from exact import DEVICE, needs_gpu, relative_error
from tiny import needs_transformers_5, transformers
from torch.profiler import ProfilerActivity, profile

import cutegemm
from cutegemm.hf.decoder.proofs import CACHE_NAMES
from cutegemm.hf.generation import loop
from cutegemm.hf.generation.graph import Graphed

pytestmark = needs_transformers_5
BATCH = {"inputs": PROMPT, "attention_mask": PADDING}
NEW = {"max_new_tokens": 9, "eos_token_id": None}
RECORDS = {"return_dict_in_generate": True, "output_logits": True, "output_scores": True}


@pytest.fixture(autouse=True)
def steps(monkeypatch):
    """For each step of the fast loop, whether it is a graph's. Kernels are built when needed."""
    found, run = [], Graphed.run
    monkeypatch.setattr(Graphed, "run", lambda x, f: found.append(x.is_capturable) or run(x, f))
    monkeypatch.setattr(sys.modules["cutegemm.models.generate"], "warm_up_for_generation", id)
    return found


def was_captured(steps):
    return steps[-1] == (DEVICE == "cuda")


@pytest.fixture(scope="module")
def model():
    return cutegemm.quantize_model(decoder(), "int8_row")


@torch.no_grad()
def assert_follows(plain, output, mask, error=0.02):
    """Each step's logits are those of one pass over the whole text, whatever was chosen."""
    new = len(output.logits)
    mask = torch.nn.functional.pad(mask, (0, new), value=1)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    expected = plain(output.sequences, attention_mask=mask, position_ids=positions).logits
    for step, found in enumerate(output.logits):
        assert relative_error(found, expected[:, step - new - 1]) < error, step
    assert torch.equal(torch.stack(output.scores, 1).argmax(2), output.sequences[:, -new:])


def cache_of(output):
    return next(output[name] for name in CACHE_NAMES if name in output)


@pytest.mark.parametrize("mask", [PADDING, torch.ones_like(PADDING)], ids=["padded", "even"])
@pytest.mark.parametrize("name", FAMILIES)
def test_each_family(name, mask, steps):
    model = cutegemm.quantize_model(decoder(name), "int8_row")
    output = cutegemm.generate(model, PROMPT, attention_mask=mask, **NEW, **RECORDS)
    assert output.sequences.shape == (3, 20)
    assert was_captured(steps)
    assert_follows(in_fp32(cutegemm.dequantize_model(model)), output, mask)


@pytest.mark.parametrize("format", ["fp8_block", "fp8_row"])
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_a_batch_whose_attention_quantises_its_result(name, format):
    model = cutegemm.quantize_model(decoder(name), format, activations="fp8_group")
    mask = PADDING.repeat(6, 1)
    output = cutegemm.generate(model, PROMPT.repeat(6, 1), attention_mask=mask, **NEW, **RECORDS)
    assert_follows(in_fp32(cutegemm.dequantize_model(model)), output, mask, 0.12)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_change_between_two_layers_reaches_the_second_ones_norm(mode, monkeypatch):
    model = cutegemm.quantize_model(decoder("gemma2"), "int8_row")
    plain = in_fp32(cutegemm.dequantize_model(deepcopy(model)))
    kind = type(plain.model.layers[0])
    call = kind.__call__
    monkeypatch.setattr(kind, "__call__", lambda *x, **options: call(*x, **options).add_(1))
    with mode():
        output = cutegemm.generate(model, **BATCH, **NEW, **RECORDS)
    assert_follows(plain, output, PADDING)


@pytest.mark.parametrize("name", ["llama", "mistral", "granite", "olmo2", "gpt_neox"])
def test_a_model_that_is_not_fused(name, steps):
    model = decoder(name, torch.float32)
    output = cutegemm.generate(model, **BATCH, **NEW, **RECORDS)
    assert was_captured(steps)
    assert_follows(model, output, PADDING, 1e-3)


def test_a_reply_that_outgrows_its_cache_and_a_prompt_in_chunks(model, monkeypatch):
    monkeypatch.setattr(loop, "FIRST_ROOM", 1)
    monkeypatch.setattr(loop, "CAPACITY_STEP", 4)
    options = NEW | {"max_new_tokens": 20, "prefill_chunk_size": 4, "repetition_penalty": 1.5}
    output = cutegemm.generate(model, **BATCH, **options, **RECORDS)
    assert_follows(in_fp32(cutegemm.dequantize_model(deepcopy(model))), output, PADDING)


class Tokens(transformers.generation.BaseStreamer):
    def __init__(self):
        self.calls = []

    def put(self, value):
        self.calls.append(value.tolist())

    def end(self):
        self.calls.append("end")


class Counting(transformers.LogitsProcessor):
    def __init__(self):
        self.lengths = []

    def __call__(self, input_ids, scores):
        self.lengths.append(input_ids.shape[1])
        return scores + (input_ids.sum(1, keepdim=True) % 5) * torch.arange(128, device=DEVICE) / 99


def stop_at_15(input_ids, scores):
    return (input_ids.shape[1] >= 15) | (input_ids[:, 0] == 2)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_new_tokens": 1},
        {"min_new_tokens": 6},
        {"min_length": 18},
        {"repetition_penalty": 3.0, "suppress_tokens": [5, 6]},
        {"no_repeat_ngram_size": 1},
        {"stopping_criteria": transformers.StoppingCriteriaList([stop_at_15])},
        {"logits_processor": Counting},
        {
            "do_sample": True,
            "top_k": 1,
            "top_p": 0.9,
            "temperature": 0.5,
            "num_return_sequences": 2,
        },
    ],
    ids=lambda options: "-".join(options),
)
def test_ends_streams_and_processors_are_those_of_transformers(options):
    """In FP32 both loops choose the same tokens. Each row ends, at its own step."""
    model, results = decoder(dtype=torch.float32), []
    free = model.generate(**BATCH, **NEW)
    usual = {"max_new_tokens": 9, "eos_token_id": free[[0, 1, 2], [13, 16, 15]].tolist()}
    for generate in (model.generate, partial(cutegemm.generate, model)):
        own, streamer, processor = usual | options, Tokens(), Counting()
        if "logits_processor" in own:
            own["logits_processor"] = transformers.LogitsProcessorList([processor])
        output = generate(**BATCH, **own, **RECORDS, streamer=streamer)
        cache_length = cache_of(output).get_seq_length()
        results.append(
            (output.sequences.tolist(), len(output.scores), cache_length, streamer.calls)
        )
    assert results[0] == results[1]
    assert processor.lengths == list(range(11, output.sequences.shape[1]))[: len(processor.lengths)]


def test_a_seed_gives_the_same_tokens(model, steps):
    results = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        results.append(cutegemm.generate(model, **BATCH, **NEW, do_sample=True, top_p=0.95))
    assert torch.equal(results[0], results[1])
    assert not torch.equal(results[0], results[2])
    assert len(set(results[0][0, -5:].tolist())) > 1, "a replay must draw anew"
    assert was_captured(steps)


@pytest.mark.parametrize("kind", ["dynamic", "fp8"])
def test_a_conversation_goes_on_from_the_users_cache(kind, steps):
    model = cutegemm.quantize_model(decoder("gemma3_text"), "int8_row")
    cache = transformers.DynamicCache(config=model.config)
    cache = cutegemm.hf.Fp8Cache(model.config, 40) if kind == "fp8" else cache
    first = cutegemm.generate(model, PROMPT, **NEW, past_key_values=cache)
    assert cache.get_seq_length() == 19
    prompt = torch.cat([first, PROMPT[:, :3]], 1)
    output = cutegemm.generate(model, prompt, **NEW, **RECORDS, past_key_values=cache)
    assert cache_of(output) is cache
    assert was_captured(steps)
    if kind == "fp8":
        with pytest.raises(ValueError, match="Raise max_cache_len"):
            cutegemm.generate(model, output.sequences, max_new_tokens=20, past_key_values=cache)
    plain = in_fp32(cutegemm.dequantize_model(model))
    assert_follows(plain, output, torch.ones_like(prompt), 0.1 if kind == "fp8" else 0.02)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"num_beams": 2}),
        ("llama", {"use_cache": False}),
        ("llama", {"output_hidden_states": True}),
        ("llama", {"prompt_lookup_num_tokens": 2}),
        ("bloom", {}),
    ],
)
def test_what_the_loop_lacks_goes_to_transformers(name, options, steps):
    model, options = decoder(name, torch.float32), options | {"max_new_tokens": 4}
    expected = model.generate(PROMPT[:1], **options)
    assert torch.equal(cutegemm.generate(model, PROMPT[:1], **options), expected)
    assert not steps


def test_a_step_that_waits_for_the_gpu_is_not_captured(steps):
    scaling = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    model = decoder(dtype=torch.float32, rope_parameters=scaling, max_position_embeddings=14)
    expected = deepcopy(model).generate(PROMPT, **NEW)
    assert torch.equal(cutegemm.generate(model, PROMPT, **NEW), expected)
    assert steps == [False] * 8


def test_hooks_and_edits_act_on_every_step(model):
    model, calls = deepcopy(model), []
    before = cutegemm.generate(model, **BATCH, **NEW)
    model.model.layers[1].mlp.down_proj.weight.data = torch.randn(256, 384, device=DEVICE).half()
    output = cutegemm.generate(model, **BATCH, **NEW, **RECORDS)
    assert not torch.equal(output.sequences, before)
    model.model.layers[0].mlp.register_forward_hook(lambda *_: calls.append(0))
    cutegemm.generate(model, **BATCH, **NEW)
    assert len(calls) == 9
    assert_follows(in_fp32(cutegemm.dequantize_model(model)), output, PADDING)


@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
def test_an_interruption_at_any_step_leaves_the_model_usable(model, error, monkeypatch):
    options, forward = BATCH | NEW | {"do_sample": True, "top_k": 1}, loop.Loop.forward
    expected = cutegemm.generate(model, **options)
    for steps_before in range(2):  # on a GPU, the second one is being captured
        left = iter(range(steps_before))

        def failing(self, left=left):
            result = forward(self)
            if next(left, None) is None:
                raise error
            return result

        with monkeypatch.context() as patch, pytest.raises(error):  # noqa: PT012
            patch.setattr(loop.Loop, "forward", failing)
            cutegemm.generate(model, **options)
        assert torch.equal(cutegemm.generate(model, **options), expected)


def test_nothing_outlives_the_model():
    model = cutegemm.quantize_model(decoder(), "int8_row")
    cutegemm.generate(model, PROMPT, **NEW)
    references = [weakref.ref(x) for x in model.modules()]
    del model
    gc.collect()
    assert not any(x() is not None for x in references)


@needs_gpu
def test_memory_does_not_grow_with_calls(model):
    reserved = []
    for _ in range(8):
        cutegemm.generate(model, **BATCH, **NEW)
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] == reserved[2]


@needs_gpu
@pytest.mark.parametrize("batch", [1, 8])
@pytest.mark.parametrize("format", ["bf16", "fp8_block", "nvfp4", "int4_group"])
def test_a_layer_takes_at_most_8_launches(format, batch, monkeypatch):
    monkeypatch.setattr(loop, "has_global_hooks", lambda: True)  # so that no step is a graph

    def launches(layers, new):
        model = decoder(dtype=torch.bfloat16, num_hidden_layers=layers)
        generate = partial(cutegemm.generate, cutegemm.quantize_model(model, format), prompt)
        generate(**NEW)
        with profile(activities=[ProfilerActivity.CUDA]) as trace:
            generate(**NEW | {"max_new_tokens": new})
        return sum(x.device_type == torch.autograd.DeviceType.CUDA for x in trace.events())

    prompt = PROMPT[:1].repeat(batch, 60)
    assert 0 < launches(2, 3) - launches(2, 2) - (launches(1, 3) - launches(1, 2)) <= 8
