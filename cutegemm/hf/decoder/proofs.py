"""Proves that a class's `forward` computes what the fused decoder layer does.

Many models differ from a Llama in one detail, so a name proves nothing. A `forward` passes if it
uses only listed names and compares no numbers, which leaves it a fixed formula of its children; and
if it then agrees with our formula on random inputs, with stand-ins for those children.
"""

import dis
import inspect
from collections.abc import Callable
from functools import cache, partial
from types import FunctionType, MethodType, SimpleNamespace
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import Module

from cutegemm.core.rotary import Rotary
from cutegemm.reference.attention import rotated
from cutegemm.stages import RmsNorm

Forward = Callable[..., object]

CACHE_NAMES = "cache", "past_key_values"  # it depends on the version of transformers
ROTATION, INTERFACES = "apply_rotary_pos_emb", "ALL_ATTENTION_FUNCTIONS"
DECORATING_PACKAGES = "transformers", "kernels"
EPS_NAMES = "variance_epsilon", "eps"
NORM_NAMES = {*EPS_NAMES, "weight", "_norm", "torch", "rsqrt", "pow", "mean"}
NORM_NAMES |= {"dtype", "to", "float", "float32", "type_as"}
PROJECTIONS = "q_proj", "k_proj", "v_proj", "o_proj"
# What may reach the attention function, with a value that shows where it came from.
OPTIONS = {
    "scaling": 0.375,
    "sliding_window": 5,
    "config.sliding_window": 7,
    "attn_logit_softcapping": 9.5,
    "sinks": "sinks",
}
ATTENTION_NAMES = {*PROJECTIONS, *OPTIONS, "q_norm", "k_norm", "head_dim", "layer_idx", "update"}
ATTENTION_NAMES |= {ROTATION, INTERFACES, "get_interface", "eager_attention_forward", "getattr"}
ATTENTION_NAMES |= {"config", "_attn_implementation", "training", "attention_dropout"}
ATTENTION_NAMES |= {"shape", "view", "transpose", "reshape", "contiguous"}
# The norms before and after the attention, and then those before and after the MLP.
NORM_PLACES = (
    ("input_layernorm", None, "post_attention_layernorm", None),
    (
        "input_layernorm",
        "post_attention_layernorm",
        "pre_feedforward_layernorm",
        "post_feedforward_layernorm",
    ),
)
LAYER_NAMES = {"self_attn", "mlp", *NORM_PLACES[1]}
WRONG_FORM = AttributeError, TypeError, ValueError, RuntimeError, KeyError


class NormForm(NamedTuple):
    eps_name: str
    offset: float
    keeps_dtype: bool  # the result has the input's dtype, even beside an FP32 gain


class AttentionForm(NamedTuple):
    has_norms: bool  # of each head of the queries and the keys
    has_half_tables: bool  # its cosines have D / 2 columns
    options: tuple[tuple[str, str], ...]  # each keyword of the attention function, and its source
    updates_with_kwargs: bool
    rotation: Callable[..., object]  # the function that was proved


class LayerForm(NamedTuple):
    norms: tuple[str | None, ...]  # as in `NORM_PLACES`
    mlp_returns_pair: bool
    cache_name: str


@cache
def norm_form(kind: type[Module], forward: Forward) -> NormForm | None:
    helper = getattr(kind, "_norm", None)
    if not all(_formula(x, NORM_NAMES) for x in (forward, helper or forward)):
        return None
    x, gain, eps = random(0, 3, 8), random(1, 8), 0.25
    for eps_name in EPS_NAMES:
        stand_in = SimpleNamespace(weight=gain, **{eps_name: eps})
        stand_in._norm = helper and MethodType(helper, stand_in)
        try:
            result, halved = (cast(Tensor, forward(stand_in, y)) for y in (x, x.bfloat16()))
        except WRONG_FORM:
            continue
        for offset in (0.0, 1.0):
            if _agree(result, RmsNorm(gain, eps, offset).reference(x)):
                return NormForm(eps_name, offset, halved.dtype == torch.bfloat16)
    return None


@cache
def attention_form(forward: Forward) -> AttentionForm | None:
    if not (formula := _formula(forward, ATTENTION_NAMES)):
        return None
    for has_half_tables in (False, True):
        try:
            if found := _try_attention(formula, has_half_tables):
                return found
        except WRONG_FORM:
            continue
    return None


def _try_attention(formula: FunctionType, has_half_tables: bool) -> AttentionForm | None:
    size = 8
    widths = {"q_proj": (6, 4 * size), "k_proj": (6, 2 * size), "v_proj": (6, 2 * size)}
    widths |= {"o_proj": (4 * size, 6), "q_norm": (size, size), "k_norm": (size, size)}
    children = {name: _child(seed, *x) for seed, (name, x) in enumerate(widths.items())}
    x, attended = random(7, 2, 3, 6), random(8, 2, 3, 4, size)
    tables = [random(seed, 2, 3, size // (1 + has_half_tables)) for seed in (9, 10)]
    config = SimpleNamespace(
        _attn_implementation="", sliding_window=OPTIONS["config.sliding_window"]
    )
    stand_in = SimpleNamespace(**children, **OPTIONS, config=config, head_dim=size, layer_idx=11)
    stand_in.training, stand_in.attention_dropout = False, 0.5

    updates: list[tuple[int, dict]] = []
    calls: list[tuple[tuple, dict]] = []

    def update(k: Tensor, v: Tensor, index: int, **others: object) -> tuple[Tensor, Tensor]:
        updates.append((index, others))
        return 2 * k, 3 * v

    def attend(*arguments: object, **options: object) -> tuple[Tensor, None]:
        calls.append((arguments, options))
        return attended, None

    scope = formula.__globals__ | {INTERFACES: SimpleNamespace(get_interface=lambda *_: attend)}
    probe = FunctionType(formula.__code__, scope, argdefs=formula.__defaults__)
    inputs = {_cache_name(formula): SimpleNamespace(update=update), "other": "other"}
    result, _ = probe(stand_in, x, position_embeddings=tables, attention_mask="mask", **inputs)

    has_norms = "q_norm" in formula.__code__.co_names
    q, k, v = (children[name](x).unflatten(2, (-1, size)) for name in PROJECTIONS[:3])
    q, k = (children["q_norm"](q), children["k_norm"](k)) if has_norms else (q, k)
    q, k = rotated(q, k, Rotary(tables[0], tables[1]))
    [((module, *given, mask), options)] = calls
    sources = {value: name for name, value in OPTIONS.items()}
    [(index, update_options)] = updates
    is_same = (
        (module, mask, index) == (stand_in, "mask", 11)
        and (options.pop("dropout"), options.pop("other")) == (0, "other")
        and update_options in ({}, {"kwargs": {"other": "other"}})
        and options.keys() <= {"scaling", "sliding_window", "softcap", "s_aux"}
        and all(_agree(a, b.transpose(1, 2)) for a, b in zip(given, (q, 2 * k, 3 * v), strict=True))
        and _agree(result, children["o_proj"](attended.flatten(2)))
    )
    named = tuple((keyword, sources[value]) for keyword, value in options.items())
    rotation = formula.__globals__[ROTATION]
    form = AttentionForm(has_norms, has_half_tables, named, bool(update_options), rotation)
    return form if is_same else None


@cache
def layer_form(forward: Forward) -> LayerForm | None:
    if not (formula := _formula(forward, LAYER_NAMES)):
        return None
    for norms in NORM_PLACES:
        for mlp_returns_pair in (False, True):
            try:
                if _try_layer(
                    formula, form := LayerForm(norms, mlp_returns_pair, _cache_name(formula))
                ):
                    return form
            except WRONG_FORM:
                continue
    return None


def _try_layer(formula: FunctionType, form: LayerForm) -> bool:
    children = {name: _child(seed, 6, 6) for seed, name in enumerate(sorted(LAYER_NAMES))}
    attention, mlp, x = children["self_attn"], children["mlp"], random(7, 2, 3, 6)
    names = form.cache_name, "attention_mask", "position_embeddings", "position_ids", "other"
    inputs = {name: name for name in names}

    def attend(hidden_states: Tensor, **given: object) -> tuple[Tensor, None]:
        if not inputs.items() <= given.items():
            raise ValueError("The layer does not pass on its inputs.")
        return attention(hidden_states), None

    stand_in = SimpleNamespace(**children | {"self_attn": attend})
    stand_in.mlp = (lambda x: (mlp(x), None)) if form.mlp_returns_pair else mlp
    result = formula(stand_in, x, **inputs)
    norms = [children[name] if name else torch.clone for name in form.norms]
    x = x + norms[1](attention(norms[0](x)))
    return _agree(result, x + norms[3](mlp(norms[2](x))))


@cache
def unwrapped(function: Forward) -> Forward:
    """Without the decorators of transformers, which only rename arguments and look up kernels."""

    def is_foreign(x: Forward) -> bool:
        module = getattr(x, "__globals__", {}).get("__name__", "")
        return module.partition(".")[0] not in DECORATING_PACKAGES

    return cast(Forward, inspect.unwrap(function, stop=is_foreign))


def _formula(forward: Forward, names: set[str]) -> FunctionType | None:
    function = unwrapped(forward)
    if not isinstance(function, FunctionType) or function.__closure__:
        return None
    code = function.__code__
    is_nested = any(map(inspect.iscode, code.co_consts))
    tests = any(x.opname in ("COMPARE_OP", "CONTAINS_OP") for x in dis.get_instructions(code))
    return function if set(code.co_names) <= names and not (is_nested or tests) else None


def _cache_name(formula: FunctionType) -> str:
    (name,) = set(CACHE_NAMES).intersection(inspect.signature(formula).parameters)
    return name


def random(seed: int, *shape: int) -> Tensor:
    """It leaves torch's own generator and defaults alone."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def _child(seed: int, k: int, n: int) -> Callable[[Tensor], Tensor]:
    """A function that commutes with no other."""
    return partial(lambda weight, x: (x[..., None] * weight).sum(-2).sin(), random(seed, k, n))


def _agree(x: object, y: Tensor) -> bool:
    return isinstance(x, Tensor) and x.shape == y.shape and torch.allclose(x, y, 1e-4, 1e-4)
