import pytest


@pytest.fixture
def file(tmp_path):
    """Writes these lines."""

    def write(*lines, name="s.csv"):
        (tmp_path / name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
        return tmp_path / name

    return write
