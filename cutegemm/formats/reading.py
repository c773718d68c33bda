"""Reads users' files up to a stated size. docs/limits.md lists every limit."""

import json
from functools import partial
from itertools import islice
from pathlib import Path

MIB = 2**20


def read_bytes(path: Path, limit: int) -> bytes:
    with path.open("rb") as file:
        # `read` would allocate the whole limit, and a pipe or a device has no size to ask for.
        chunks = list(islice(iter(partial(file.read, MIB), b""), limit // MIB + 1))
    if sum(map(len, chunks)) > limit:
        raise ValueError(f"{path} is over the limit of {limit // MIB} MiB. Check that it is right.")
    return b"".join(chunks)


def read_object(path: Path, limit: int, kind: str) -> dict:
    """A JSON object. `kind` says what the file should be, as in "a model's config"."""
    content = read_bytes(path, limit)
    try:
        found = json.loads(content)
    except RecursionError:
        raise ValueError(f"{path} is not {kind}: its JSON is nested too deeply.") from None
    except ValueError as error:
        raise ValueError(f"{path} is not {kind}: {error}.") from None
    if not isinstance(found, dict):
        raise ValueError(f"{path} is not {kind}: it must hold a JSON object.")
    return found
