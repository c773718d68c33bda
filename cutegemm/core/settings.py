"""The environment variables, each read at the moment it matters."""

import os
import sys
from pathlib import Path


def cache_dir() -> Path:
    if named := named_cache_dir():
        return named
    return (_path("XDG_CACHE_HOME") or Path("~/.cache").expanduser()) / "cutegemm"


def named_cache_dir() -> Path | None:
    return _path("CUTEGEMM_CACHE_DIR")


def record_file() -> Path | None:
    return _path("CUTEGEMM_RECORD")


def tuned_table() -> Path | None:
    return _path("CUTEGEMM_TUNED")


def strict() -> bool:
    return _is_on("CUTEGEMM_STRICT")


def self_check() -> bool:
    return _is_on("CUTEGEMM_SELF_CHECK", default=True)


def log(message: str, *values: object) -> None:
    """As in `logging`, the values are formatted only if the message is printed."""
    if _is_on("CUTEGEMM_LOG"):
        print(f"cutegemm: {message % values if values else message}", file=sys.stderr)


def _path(name: str) -> Path | None:
    named = os.environ.get(name)
    return Path(named).expanduser() if named else None


def _is_on(name: str, default: bool = False) -> bool:
    value = os.environ.get(name, "").lower()
    return value not in ("0", "false", "no", "off") if value else default
