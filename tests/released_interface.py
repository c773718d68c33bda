"""Compares today's public calls with those of a release."""

import inspect
from functools import reduce

import cutegemm


def public(name):
    return reduce(getattr, name.split("."), cutegemm)


def assert_signature_holds(name, released):
    """Old parameters keep their kinds, positions and any defaults. New ones are optional."""
    found = [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(public(name)).parameters.values()
    ]
    required = {name for name, _, default in released if default is None}
    found = [[name, kind, None if name in required else x] for name, kind, x in found]
    positional = [each for each in released if each[1] == "POSITIONAL_OR_KEYWORD"]
    assert found[: len(positional)] == positional
    assert [each for each in found if each in released] == released
    assert all(x[2] or x[1].startswith("VAR") for x in found if x not in released)
