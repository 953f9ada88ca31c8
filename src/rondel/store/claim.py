"""A run's claim on `--out`: the lock, what may be touched there, and replacing a model.

A model that is to be replaced stays whole while the new one is trained in a folder inside it.
One rename then makes the new one count, and `Folder` finds its files while they move in.
"""

import contextlib
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import filelock

from rondel.errors import FormatError, RondelError
from rondel.parsing import entry, parse_json
from rondel.store.folder import CONFIG, ENCODER, FILES, READY, RESUME, TOKEN_TABLE, WEIGHTS, Folder
from rondel.store.writing import PARTIAL, keep_permissions, same_file

_LOCK = ".lock"
_NEW = ".rondel-new"  # holds the new model while it is trained


@contextlib.contextmanager
def claimed(out: Folder, resume: bool, overwrite: bool) -> Iterator[Folder]:
    """Yields the folder to train in. If that holds a run, it is the one to go on with."""
    with _locked(out):
        _move_in(out)
        _check_files(out)
        new = Folder(out.path / _NEW)
        if resume and new.has(RESUME):
            home = new
        elif overwrite and out.has(CONFIG):
            _remove(new)
            new.path.mkdir()
            home = new
        elif resume or overwrite or not out.has(CONFIG):
            home = out
        else:
            raise RondelError(
                f"{out.path} already holds a model; give --resume to go on with it, "
                "--overwrite to replace it, or another --out"
            )
        for leftover in home.path.glob(f".*.????????{PARTIAL}"):  # of a killed run
            leftover.unlink()
        try:
            yield home
        except KeyboardInterrupt:  # the run was saved, and ends as if its budget were spent
            _settle(out, succeeded=home is new)
            raise
        except BaseException:
            _settle(out, succeeded=False)
            raise
        _settle(out, succeeded=home is new)


def check_apart(out: Folder, kept: Iterable[Path]) -> None:
    """Refuses an `out` in which a run would replace or remove any of a base model's files."""
    ours = [Folder(out.path / name) for name in ("", _NEW, READY)]
    for path in kept:
        if any(same_file(path, file) for folder in ours for file in folder.files()):
            raise RondelError(
                f"--out: {out.path} holds the model of --from, which stays as it is; "
                "name a new folder"
            )


def check_room_for_encoder(out: Folder) -> None:
    if out.has(ENCODER) and not _has_encoder(out):
        raise _foreign(out, ENCODER)


@contextlib.contextmanager
def _locked(out: Folder) -> Iterator[None]:
    """Makes the folder, and keeps other runs out of it. A killed run's lock dies with it."""
    path, made = out.path / _LOCK, not out.path.exists()
    if path.is_symlink() or (path.exists() and path.stat().st_size and not _ours(out)):
        raise _foreign(out, _LOCK)
    try:
        out.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(path, blocking=False).acquire()
    except filelock.Timeout:
        raise RondelError(f"another run is writing {out.path}; choose another --out") from None
    except FileExistsError:
        raise RondelError(f"--out: {out.path} is a file; name a folder") from None
    except OSError as error:
        raise RondelError(f"--out: cannot write {out.path}: {error.strerror}") from None
    with lock:
        try:
            yield
        finally:
            if not _ours(out):  # a run that wrote nothing leaves nothing
                with contextlib.suppress(OSError):
                    path.unlink()
                    if made:
                        out.path.rmdir()


def _ours(folder: Folder) -> list[str]:
    """Returns the names that the folder's config vouches for. It is the first file that a run
    writes."""
    path = folder.path / CONFIG  # not that of a model that waits to move in
    try:
        config = parse_json(path.read_bytes() if path.is_file() else "")
        options = entry(config, "options", dict)
    except FormatError:
        return []
    if not {"format_version", "task"} <= config.keys():
        return []
    names = [name for name in FILES if name != TOKEN_TABLE or "token_table" in config]
    return [name for name in names if "encoder" in options or not name.startswith(ENCODER)]


def _has_encoder(folder: Folder) -> bool:
    return any(name.startswith(ENCODER) for name in _ours(folder))


def _check_files(out: Folder) -> None:
    ours = _ours(out)
    for name in FILES:
        path = out.path / name
        written = name in ours or not name.startswith(ENCODER)
        if written and (path.is_symlink() or (path.exists() and name not in ours)):
            raise _foreign(out, name)


def _foreign(out: Folder, name: str) -> RondelError:
    return RondelError(
        f"--out: {out.path / name} is not part of a model that rondel can read, and would be "
        "lost; move it away, or choose another --out"
    )


def _settle(out: Folder, succeeded: bool) -> None:
    """After a failure the new run stays where it is, if `--resume` can go on with it."""
    new = Folder(out.path / _NEW)
    if succeeded and new.has(WEIGHTS):
        for name in FILES:
            if new.has(name):
                keep_permissions(out.path / name, new.path / name)
        new.path.rename(out.path / READY)
        _move_in(out)
    elif not new.has(RESUME):
        _remove(new)


def _move_in(out: Folder) -> None:
    """Moves the new model in, with only renames, which need no room. If a kill cuts them short, the
    next run finishes them."""
    ready = Folder(out.path / READY)
    if ready.has(CONFIG):
        for name in reversed(_ours(out)[1:]):
            (out.path / name).unlink(missing_ok=True)
        if _has_encoder(out):
            with contextlib.suppress(OSError):
                (out.path / ENCODER).rmdir()
    # The encoder is read as a folder, so it moves as one, with whatever else lay in the old one.
    if ready.has(ENCODER) and (out.path / ENCODER).is_dir():
        for path in list((out.path / ENCODER).iterdir()):
            path.replace(ready.path / ENCODER / path.name)
        (out.path / ENCODER).rmdir()
    for name in filter(ready.has, dict.fromkeys(Path(name).parts[0] for name in FILES)):
        (ready.path / name).replace(out.path / name)
    _remove(ready)


def _remove(folder: Folder) -> None:
    if folder.path.is_dir():
        (folder.path / RESUME).unlink(missing_ok=True)  # so that no part of a run is resumed
        shutil.rmtree(folder.path)
