"""The native code that a fused step may call. All else could keep a state or see the outside world.

torch's operators are allowed here because the tape sees each of them, and has rules of its own.
"""

import bisect
import builtins
import cmath
import collections
import contextvars
import functools
import importlib
import inspect
import itertools
import math
import operator
import re
import sys
import threading
import types
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from rondel import torch_private
from rondel.backends.reference.evaluate import evaluate, named

Function = TypeVar("Function", bound=Callable[..., Any])


def _members(owner: object, names: str = "") -> Iterator[Any]:
    """Yields the named members that this version has, or else all native functions and classes."""
    for name in names.split() or dir(owner):
        member = getattr(owner, name, None)
        if isinstance(member, types.BuiltinFunctionType | type) if not names else member:
            yield member


_OPERATORS = """abs add and_ attrgetter concat contains eq floordiv ge getitem gt index inv invert
    is_ is_not itemgetter le lshift lt matmul mod mul ne neg not_ or_ pos pow rshift sub truediv
    truth xor"""
_BUILTINS = """abs all any bin bool bytes callable chr classmethod complex dict dir divmod enumerate
    float format frozenset getattr globals hasattr hash hex id int isinstance issubclass len list
    locals object ord pow property range repr reversed round set slice staticmethod str sum super
    tuple type vars zip __build_class__ __import__"""

_NUMPY_CORE = np.empty.__self__  # type: ignore[attr-defined]
PURE = {
    *_members(builtins, _BUILTINS),
    *_members(math),
    *_members(cmath),
    *_members(operator, _OPERATORS),
    *_members(collections, "OrderedDict deque"),
    *_members(types, "SimpleNamespace MethodType MappingProxyType"),
    *_members(importlib.import_module("_abc"), "_abc_instancecheck _abc_subclasscheck"),
    *_members(sys, "exc_info exception intern"),
    *_members(np, "array asarray asanyarray arange zeros empty dtype promote_types"),
    *_members(_NUMPY_CORE, "_array_converter interp normalize_axis_index"),
    *np.sctypeDict.values(),
    functools.partial,
    threading.get_ident,
    warnings.warn,  # which by default shows once, in the loop too
    weakref.ref,
    *_members(torch, "Size device finfo iinfo"),
    *torch_private.PURE_CALLABLES,
    *(
        f
        for f in _members(torch_private.NATIVE_MODULE)
        if f.__name__.startswith(torch_private.QUERY_PREFIXES)
    ),
    *(function for owner in torch_private.OPERATOR_NAMESPACES for function in _members(owner)),
}
TENSOR_METHODS = [
    method
    for method in vars(torch_private.TensorBase).values()
    if type(method) is types.MethodDescriptorType
]
HIGHER_ORDER = {
    *_members(builtins, "filter iter map max min sorted"),
    *_members(itertools),
    *_members(bisect, "bisect_left bisect_right"),
    collections.defaultdict,
    functools.reduce,
}
"""These are pure if the functions among their arguments are."""

IMMUTABLE = (
    *(int, float, complex, str, bytes, tuple, frozenset, range, slice, type(None)),
    *(np.generic, np.dtype, re.Pattern, re.Match, types.MappingProxyType, torch.dtype),
    *_members(_NUMPY_CORE, "_array_converter"),
)
LOCKS = (type(threading.Lock()), type(threading.RLock()))
CONTAINERS = (list, dict, set, collections.deque)
READING_METHODS = {
    *("copy", "count", "get", "index", "items", "keys", "values", "difference", "intersection"),
    *("isdisjoint", "issubset", "issuperset", "union", "__contains__", "__getitem__", "__iter__"),
    *("__len__", "__reversed__"),
}
OBJECT_METHODS = {"__getattribute__", "__eq__", "__ne__", "__hash__", "__repr__", "__reduce_ex__"}
CLASS_METHODS = {"fromkeys", "mro", "__instancecheck__", "__subclasscheck__", "__subclasses__"}
OTHER_METHODS = {(contextvars.ContextVar, "get"), (types.FunctionType, "__get__")}

# NumPy's functions and methods, each with the position of its argument `out`, counting `self`.
_NO_OUT = sys.maxsize
NUMPY_OUT = (
    dict.fromkeys(("astype", "copy", "flatten", "item", "ravel", "reshape", "squeeze"), _NO_OUT)
    | dict.fromkeys(("tolist", "transpose", "empty_like", "result_type", "where"), _NO_OUT)
    | dict.fromkeys(("argsort", "nonzero", "repeat", "searchsorted"), _NO_OUT)
    | dict.fromkeys(("all", "any", "argmax", "argmin", "concatenate", "dot", "max", "min"), 2)
    | dict.fromkeys(("clip", "cumprod", "cumsum", "mean", "prod", "std", "sum", "var"), 3)
    | {"copyto": 0, "fill": 0, "sort": 0, "round": 2, "reduce": 4, "accumulate": 4, "outer": 3}
)


def _codes(*functions: Any) -> set[types.CodeType]:
    """Leaves out those that are native in this version of their library."""
    return {f.__code__ for f in map(inspect.unwrap, functions) if hasattr(f, "__code__")}


TRUSTED = _codes(
    *torch_private.MODULE_CALLS,
    nn.Module.__getattr__,
    nn.Linear.forward,
    torch.autograd.Function.apply,
    torch.autograd.function.BackwardCFunction.apply,
    *torch_private.OPERATOR_CALLS,
)
"""This Python code has no effects of its own. What it calls in Python is still watched."""

UNWATCHED = _codes(
    torch.overrides.handle_torch_function,
    # What these change, they change back.
    torch.autocast.__init__,
    torch.autocast.__enter__,
    torch.autocast.__exit__,
    np.errstate.__enter__,
    np.errstate.__exit__,
    # These at most fill caches of their own.
    vars(importlib)["_bootstrap"]._find_and_load,
    evaluate,
    named,
    inspect.signature,
    re._compile,  # type: ignore[attr-defined]
    vars(warnings)["_showwarnmsg"],
    *torch_private.CACHING_FUNCTIONS,
)
"""Neither this Python code nor what it calls is watched."""


def not_watched(function: Function) -> Function:
    UNWATCHED.add(function.__code__)
    return function


def is_unwatched(code: types.CodeType) -> bool:
    return code in UNWATCHED or code.co_qualname in torch_private.MODULE_TAGGERS
