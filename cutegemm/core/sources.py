"""Hashes the source that some modules depend on, which it finds from their imports."""

import re
from collections.abc import Iterator
from functools import cache
from hashlib import sha256
from pathlib import Path

PACKAGE = Path(__file__).parent.parent


def _module_of(path: Path) -> str:
    parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
    return ".".join(parts).removesuffix(".__init__")


# It is read at import, so that it is the code that this process runs.
SOURCES = {_module_of(path): path.read_bytes() for path in PACKAGE.rglob("*.py")}
# Parsing the modules with `ast` would add a third of a second to a process's first call.
IMPORT = re.compile(rb"^ *(?:from (cutegemm\S*) import (\([^)]*\)|.*)|import (cutegemm\S*))", re.M)


@cache
def source_hash(*modules: str) -> str:
    return sha256(b"".join(SOURCES[name] for name in sorted(imported_by(*modules)))).hexdigest()


def imported_by(*modules: str) -> set[str]:
    """Those of these modules that are ours, and all of ours that they import, even indirectly."""
    found: set[str] = set()
    waiting = list(modules)
    while waiting:
        if (name := waiting.pop()) in SOURCES and name not in found:
            found.add(name)
            waiting += _imports(name)
    return found


def _imports(module: str) -> Iterator[str]:
    """An imported name may be a module too."""
    for package, names, whole in IMPORT.findall(SOURCES[module]):
        yield (package or whole).decode()
        yield from (f"{package.decode()}.{name}" for name in re.findall(r"\w+", names.decode()))
