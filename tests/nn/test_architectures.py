"""A tiny model of each of many transformers architectures is quantised, saved and reloaded."""

from copy import deepcopy

import pytest
import torch
from architectures import DECODERS, small
from exact import DEVICE, relative_error
from tiny import TOKENS, needs_transformers_5, ours, transformers

from cutegemm import dequantize_model, from_pretrained, quantize_model, summary

pytestmark = [needs_transformers_5, pytest.mark.filterwarnings("ignore:.*stays unquantised")]

ENCODERS = [
    "bert",
    "roberta",
    "distilbert",
    "albert",
    "electra",
    "deberta-v2",
    "modernbert",
    "mpnet",
]
SEQ2SEQ = ["t5", "bart", "pegasus"]
QUICK = {"gpt_neox", "falcon", "mamba", "jamba", "bert", "t5", "vit", "gemma3"}


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(DEVICE)


def vision_language(name, text, vision, tokens, **options):
    config = transformers.AutoConfig.for_model(
        name, text_config=small(text), vision_config=small(vision), image_token_index=127, **options
    )
    ids = TOKENS[:2].clamp(max=126)
    ids[:, 1 : 1 + tokens] = 127
    return "ImageTextToText", config, {"input_ids": ids, "pixel_values": noise(2, 3, 32, 32)}


def case(name):
    """The task, the config and the inputs."""
    text, images = {"input_ids": TOKENS}, {"pixel_values": noise(4, 3, 32, 32)}
    if name in DECODERS:
        return "CausalLM", small(name, **DECODERS[name]), text | {"use_cache": False}
    if name in ENCODERS:
        return "MaskedLM", small(name), text
    if name in SEQ2SEQ:
        return "Seq2SeqLM", small(name), text | {"decoder_input_ids": TOKENS}
    if name == "whisper":
        inputs = {"input_features": noise(4, 80, 32), "decoder_input_ids": TOKENS}
        return "SpeechSeq2Seq", small(name, max_source_positions=16), inputs
    if name == "llava":
        return vision_language(name, "llama", "clip_vision_model", 16)
    if name == "gemma3":
        return vision_language(name, "gemma3_text", "siglip_vision_model", 4, mm_tokens_per_image=4)
    return "ImageClassification", small(name, num_labels=16), images


NAMES = [*DECODERS, *ENCODERS, *SEQ2SEQ, "whisper", "vit", "dinov2", "llava", "gemma3"]


@pytest.mark.parametrize(
    "name", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in NAMES]
)
@torch.no_grad()
def test_an_architecture(name, tmp_path):
    task, config, inputs = case(name)
    torch.manual_seed(0)
    built = getattr(transformers, f"AutoModelFor{task}").from_config(config)
    built.save_pretrained(tmp_path / "plain")
    plain = type(built).from_pretrained(tmp_path / "plain").to(DEVICE)

    def run(model):
        return model(**inputs).logits.double()

    model = quantize_model(deepcopy(plain), "int8_row")
    got = run(model)
    assert len(ours(model)) >= 4
    assert model.num_parameters() == plain.num_parameters()
    assert 0 < relative_error(got, run(plain)) < 0.05
    assert relative_error(got, run(dequantize_model(deepcopy(model)))) < 0.02

    loaded = from_pretrained(tmp_path / "plain", "int8_row")
    assert ours(loaded) == ours(model)
    assert torch.equal(run(loaded), got)
    for i, each in enumerate((model, loaded)):
        each.save_pretrained(tmp_path / str(i))
        again = from_pretrained(tmp_path / str(i))
        assert summary(again).formats == summary(model).formats
        assert torch.equal(run(again), got)
