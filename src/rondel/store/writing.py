"""The one way to write a file: whole or not at all, and never over what is being read."""

import contextlib
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from rondel.errors import RondelError

PARTIAL = ".partial"  # ends the name of a file that is being written


def check_output(path: str | Path, inputs: Iterable[Path] = ()) -> Path:
    """Refuses, before any work is done, a file that cannot or must not be written."""
    path = Path(path).expanduser()
    if path.is_dir():
        raise RondelError(f"{path} is a folder; name a file to write")
    if not (folder := _real(path).parent).is_dir():
        raise RondelError(f"cannot write {path}: there is no folder {folder}")
    for source in inputs:
        if same_file(path, source):
            what = "" if path == source else f" ({source})"
            raise RondelError(f"{path} is an input{what}, and would be lost; name another file")
    return path


def same_file(one: Path, other: Path) -> bool:
    """Compares paths through links and other spellings. Only plain files count: a terminal loses
    nothing."""
    if one.exists() and other.exists():
        return one.is_file() and one.samefile(other)
    return _real(one) == _real(other)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a new file to fill, which then takes the place of `path`, with its permissions. After
    an error or a crash, or on a full disk, the old one is still there."""
    path = check_output(path)
    if path.exists() and not path.is_file():  # a pipe or a device, such as /dev/stdout
        yield path
        return
    target = _real(path)
    partial = target.with_name(f".{target.name[:50]}.{os.urandom(4).hex()}{PARTIAL}")
    try:
        if target.exists() and not os.access(target, os.W_OK):
            raise RondelError(f"cannot write {path}: it is read-only")
        partial.touch(0o600 if target.exists() else 0o666, exist_ok=False)
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        keep_permissions(target, partial)
        partial.replace(target)
    except OSError as error:
        if error.filename and Path(error.filename) not in (partial, target):
            raise  # from an input, which is read as the output is written
        raise RondelError(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_whole(path: Path, content: bytes | Iterable[bytes]) -> None:
    with replacing(path) as partial, partial.open("wb") as file:
        file.writelines([content] if isinstance(content, bytes) else content)


def keep_permissions(old: Path, new: Path) -> None:
    """Copies the permissions, and the owner too, as far as the system lets us."""
    if old.exists():
        with contextlib.suppress(PermissionError, AttributeError):  # Windows has no chown
            os.chown(new, old.stat().st_uid, old.stat().st_gid)
        with contextlib.suppress(PermissionError):  # nor has every file system modes
            shutil.copymode(old, new)


def _real(path: Path) -> Path:
    """Resolves a path. Unlike `Path.resolve`, it does not raise on a loop of links."""
    return Path(os.path.realpath(path))
