"""`to_onnx`, which also takes trained models.

What takes a step at a time is written from its network, with no torch. What needs the whole
sequence, such as a reverse direction, a text's pooling or a forecast, goes through torch's
exporter.
"""

import importlib.util
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rondel.errors import RondelError
from rondel.export.onnx.file import (
    Written,
    answers_each_step,
    stepwise_model,
    trained_model,
    write_model,
)
from rondel.export.request import Request
from rondel.export.sources import files_of, is_module, opened, path_of
from rondel.ir.stack import Layer
from rondel.runtime.shared import StoredModel
from rondel.store.files import reporting_damage
from rondel.store.folder import Folder
from rondel.store.writing import check_output

if TYPE_CHECKING:
    from rondel.export.sources import Source


def to_onnx(
    source: "Source",
    path: str | Path,
    *,
    example: Any = None,
    step: bool = False,
    state: Any = None,
    fixed: Mapping[str, Any] | None = None,
    outputs: Sequence[int] | None = None,
) -> None:
    """Writes an ONNX graph with dynamic batch and time, or for one frame if the source takes one.

    It needs `pip install "rondel[onnx]"`. `example`, `step`, `state`, `fixed` and `outputs` are as
    for `save`.

    Args:
        source: Whatever `save` takes, a `Model`, or the path of a model folder or of a file that
            `save` wrote.
        path: The file to write.

    Example:
        ```python
        import rondel

        rondel.to_onnx(rondel.GRU(8, 16), "gru.onnx")
        ```
    """
    _require("onnx")
    path = check_output(path, files_of(source))
    request = Request.checked(example, step, state, fixed, outputs)
    with reporting_damage(path_of(source) or path):
        write_model(path, _written(source, request, path))


def _written(source: Any, request: Request, path: Path) -> Written:
    runs, batch_first = None, getattr(source, "batch_first", False)
    if is_module(source):
        from rondel.export.onnx.modules import in_onnx_runtime, of_both_directions
        from rondel.nn.custom_cells.stacked import Stacked

        if isinstance(source, Stacked) and source.bidirectional and request.is_plain:
            _require("onnxscript")
            return of_both_directions(source, batch_first)
        runs = (
            {"its ONNX graph": in_onnx_runtime} if importlib.util.find_spec("onnxruntime") else {}
        )
    content = opened(source, request, path, runs).content
    if isinstance(content, StoredModel):
        return trained_model(content) if answers_each_step(content) else _of_task(source)
    if not (isinstance(content, Layer) and content.design.bidirectional):
        return stepwise_model(
            content.network(batch_first) if isinstance(content, Layer) else content,
            "input",
            "output",
        )
    _require("torch", "onnxscript")
    from rondel.export.modules import as_module
    from rondel.export.onnx.modules import of_both_directions

    return of_both_directions(as_module(content), batch_first)


def _of_task(source: Any) -> Written:
    _require("torch", "onnxscript")
    from rondel.tasks import stored_task
    from rondel.tasks.graphs import task_model

    return task_model(stored_task(Folder(folder)) if (folder := path_of(source)) else source._task)


def _require(*packages: str) -> None:
    if not all(map(importlib.util.find_spec, packages)):
        raise RondelError('ONNX export needs an extra: pip install "rondel[onnx]"')
