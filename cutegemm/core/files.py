"""How the package replaces a file, and how it adds to one."""

import os
import shutil
from pathlib import Path


def write_atomically(path: Path, content: bytes) -> None:
    """A reader sees the old content or the new. The file keeps its mode."""
    draft = path.with_name(f"{path.name}.draft")
    try:
        if exists := path.exists():
            draft.touch(0o600)  # the content may be private
        draft.write_bytes(content)
        if exists:
            shutil.copymode(path, draft)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def read_lines(path: Path) -> list[str]:
    """A file that does not exist yet has none."""
    return path.read_text("utf-8", errors="replace").splitlines() if path.is_file() else []


def append_line(path: Path, line: str) -> None:
    """It starts a new line even if the last was cut short. One write lets processes share it."""
    with path.open("a+b", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        is_torn = size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"
        file.write(("\n" * is_torn + line + "\n").encode())
