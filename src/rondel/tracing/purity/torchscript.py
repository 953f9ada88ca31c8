"""The side effects of TorchScript, which runs no Python that could be watched."""

from collections.abc import Iterator
from typing import Any

_EFFECTS = {
    "prim::SetAttr": "sets an attribute",
    "prim::Print": "prints",
    "prim::PythonOp": "calls Python",
    "prim::CallMethod": "calls a method that cannot be inlined",
}
_MADE = ("prim::ListConstruct", "prim::DictConstruct")


def script_effect(function: Any) -> str | None:
    """Names a side effect that a ScriptFunction or a ScriptMethod may have."""
    graph = function.inlined_graph
    for node in _nodes(graph):
        if effect := _EFFECTS.get(node.kind()):
            return effect
        if "!" in node.schema():  # which marks an argument that is changed
            target = next(node.inputs())
            if target.type().kind() != "TensorType" and target.node().kind() not in _MADE:
                return f"changes a {target.type().annotation_str} that it did not make"
    return None


def _nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes(inner)
