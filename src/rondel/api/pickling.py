"""A pickle or a copy of a `Model` holds the files of a model folder, so later releases open it."""

import copyreg
import tempfile
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path

from rondel.api.model import Model, load
from rondel.store.folder import FILES, Folder


def _reduce(model: Model) -> tuple[Callable[..., Model], tuple[dict[str, bytes], bool]]:
    with tempfile.TemporaryDirectory() as path:
        model._write(folder := Folder(path))
        files = {name: folder.file(name).read_bytes() for name in FILES if folder.has(name)}
    return _from_files, (files, next(model.network.parameters()).device.type == "cpu")


def _from_files(files: Mapping[str, bytes], on_cpu: bool) -> Model:
    scratch = tempfile.TemporaryDirectory()
    for name in filter(files.__contains__, FILES):
        Path(scratch.name, name).parent.mkdir(exist_ok=True)
        Path(scratch.name, name).write_bytes(files[name])
    model = load(scratch.name, device="cpu" if on_cpu else None)
    model._folder = None
    if model._task.config.encoder:  # which is read when images come
        weakref.finalize(model, scratch.cleanup)
    else:
        scratch.cleanup()
    return model


_from_files.__module__ = "rondel.api"  # as pickles name it
copyreg.pickle(Model, _reduce)
