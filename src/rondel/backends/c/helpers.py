"""The functions that a step calls: those of helpers.h, and those that depend on the weights."""

import re
from importlib import resources

from rondel.ir.quantization import Precision

# The standard library has these, for a float at a time.
_SAME_NAME = ("floor", "sqrt", "expm1", "log", "log1p", "sin", "cos", "atan", "erf", "erfc")
_UNARY = {name: name for name in _SAME_NAME} | {"round": "rint"}
_BINARY = ("pow", "fmod")
_WEIGHTS = {
    "float32": ("float", "return net_get(from);"),
    "float16": ("uint16_t", "return net_from_half(NET_CONVERT(narrow, net_u));"),
    "int8": ("int8_t", "return NET_CONVERT(NET_CONVERT(narrow, net_i), net_v);"),
}


def weight_type(precision: Precision) -> str:
    return f"typedef {_WEIGHTS[precision][0]} net_weight;"


def helpers_for(code: str, precision: Precision) -> list[str]:
    """Each stands before those that use it."""
    text = resources.files(__package__).joinpath("helpers.h").read_text("utf-8")
    _, first, *pieces = text.strip().split("\n\n\n")
    pieces += [_of_library(name, function, "a") for name, function in _UNARY.items()]
    pieces += [_of_library(name, name, "ab") for name in _BINARY]
    named = {_calls(piece)[0]: piece for piece in [*pieces, *_loading(precision)]}
    found: dict[str, str] = {}

    def add(user: str, itself: str = "") -> None:
        for name in _calls(user):
            if name in named and name not in found and name != itself:
                add(named[name], name)
                found[name] = named[name]

    add(code)
    return [first, *found.values()]


def _calls(code: str) -> list[str]:
    return re.findall(r"\b(net_\w+)\(", code)


def _of_library(name: str, function: str, operands: str) -> str:
    def listed(form: str) -> str:
        return ", ".join(map(form.format, operands))

    lines = [
        f"NET_INLINE net_v net_{name}({listed('net_v {}')}) {{",
        f"  float {listed('{}_lanes[NET_LANES]')};",
        *(f"  net_put({x}_lanes, {x});" for x in operands),
        f"  for (int k = 0; k < NET_LANES; ++k) a_lanes[k] = {function}f({listed('{}_lanes[k]')});",
        "  return net_get(a_lanes);",
        "}",
    ]
    return "\n".join(lines)


def _loading(precision: Precision) -> list[str]:
    """A vector of weights, and a table's row."""
    narrow = """\
#if NET_LANES > 1
  net_weight narrow __attribute__((vector_size(sizeof(net_weight) * NET_LANES)));
#else
  net_weight narrow;
#endif
  memcpy(&narrow, from, sizeof narrow);
"""
    body = f"{narrow * (precision != 'float32')}  {_WEIGHTS[precision][1]}"
    row = """\
NET_INLINE void net_row(float *y, const net_weight *row, float scale, int n) {
  for (int i = 0; i < n; i += NET_LANES) net_put(y + i, net_weights(row + i) * scale);
}"""
    return [f"NET_INLINE net_v net_weights(const net_weight *from) {{\n{body}\n}}", row]
