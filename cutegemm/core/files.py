"""How the package replaces a file or the files of a folder, and how it adds to one."""

import os
import shutil
import tempfile
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cutegemm.formats.reading import MIB, read_bytes

MAX_LOG_BYTES = 256 * MIB  # of a file that lines are added to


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


@contextmanager
def staged_folder(folder: Path, kind_of: Callable[[str], Hashable], last: str) -> Iterator[Path]:
    """Gives a draft folder to write in. Its files then all move into `folder`, or none does.

    They replace the files of the same name, and those of the same kind, where `kind_of` gives one.
    The file `last` leaves first and arrives last, so a folder that a crash left cannot be loaded.
    """
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file. Name a folder to write to.")
    made = [x for x in (folder, *folder.parents) if not x.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    work = Path(tempfile.mkdtemp(prefix=".saving-", dir=folder))
    draft, replaced, done = work / "new", work / "old", []
    try:
        draft.mkdir()
        replaced.mkdir()
        yield draft
        new = sorted(os.listdir(draft), key=lambda name: name == last)
        kinds, names = set(map(kind_of, new)) - {None}, set(new)
        old = [x for x in os.listdir(folder) if x in names or kind_of(x) in kinds]
        for name in (x for x in new if (folder / x).is_file()):
            shutil.copymode(folder / name, draft / name)  # the old file may have been private
        moves = [(folder / x, replaced / x) for x in sorted(old, key=lambda name: name != last)]
        for source, target in moves + [(draft / name, folder / name) for name in new]:
            done.append((source, target))
            os.replace(source, target)
    except BaseException:
        # If this fails too, the old files are kept in `work`.
        for source, target in reversed(done):
            if os.path.lexists(target) and not os.path.lexists(source):
                os.replace(target, source)
        shutil.rmtree(work)
        with suppress(OSError):
            for each in made:
                each.rmdir()
        raise
    shutil.rmtree(work)


def read_lines(path: Path) -> list[str]:
    return read_bytes(path, MAX_LOG_BYTES).decode(errors="replace").splitlines()


def earlier_lines(path: Path) -> list[str]:
    """A file that does not exist yet has none."""
    return read_lines(path) if path.is_file() else []


def append_line(path: Path, line: str) -> None:
    """It starts a new line even if the last was cut short. One write lets processes share it."""
    with path.open("a+b", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        is_torn = size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"
        file.write(("\n" * is_torn + line + "\n").encode())
