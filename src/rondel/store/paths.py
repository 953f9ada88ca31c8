"""Finding the files that a user names."""

from pathlib import Path

from rondel.errors import RondelError


def existing(path: str | Path) -> Path:
    path = Path(path).expanduser()
    if not path.exists():
        raise RondelError(f"{path}: no such file or folder")
    return path


def files_in(folder: Path) -> list[Path]:
    """Returns all files below a folder, in the order of their paths, apart from hidden ones and
    those of models that lie there."""
    marks = [path.parent for path in folder.rglob("vocabulary.json") if path.parent != folder]
    models = {home for home in marks if (home / "config.json").exists()}
    return sorted(
        path
        for path in folder.rglob("*")
        if path.is_file()
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
        and models.isdisjoint(path.parents)
    )
