"""Every private API of torch that rondel uses, each under a name that says what it is for.

torch may change these in any release, and `tests/project/test_torch_private.py` then shows which.
Native functions are bound to their names and not wrapped, as layers ask them in every call.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.autograd.function import BackwardCFunction
from torch.jit._script import RecursiveScriptModule
from torch.nn.modules import module as torch_module
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

_C: Any = torch._C  # whose stubs lack much of it

# Modes

any_autocast_enabled: Callable[[], bool] = _C._is_any_autocast_enabled
function_mode_enabled: Callable[[], bool] = _C._is_torch_function_mode_enabled
count_dispatch_modes: Callable[[], int] = _C._len_torch_dispatch_stack
jit_tracing: Callable[[], bool] = _C._is_tracing  # torch.jit.is_tracing, without its Python
set_grad_mode: Callable[[bool], None] = _C._set_grad_enabled  # which torch.no_grad calls
is_all_true: Callable[[Tensor], Tensor] = torch._is_all_true  # with which distributions validate
without_function_modes = _C.DisableTorchFunction
without_dispatch_modes = _disable_current_modes


class DispatchMode(TorchDispatchMode):
    """A dispatch mode that does not import torch's compiler, which takes seconds."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def function_modes() -> list[TorchFunctionMode]:
    """Returns those that are on, but for the one that only sets the default device."""
    modes = map(_C._get_function_stack_at, range(_C._len_torch_function_stack()))
    return [mode for mode in modes if type(mode) is not DeviceContext]


def remove_function_mode(mode: TorchFunctionMode) -> None:
    """Turns it off, also if others were entered after it."""
    above = []
    while (top := _C._pop_torch_function_stack()) is not mode:
        above.append(top)
    for other in reversed(above):
        _C._push_on_torch_function_stack(other)


def exporting() -> bool:
    """Returns whether torch.export is at work. `is_exporting` says so under torch 2.10's compiler
    too, so its flag is read for as long as torch has one."""
    if hasattr(torch.compiler, "_is_exporting_flag"):
        return torch.compiler._is_exporting_flag
    return torch.compiler.is_exporting()


def transformed() -> bool:
    """Returns whether torch.func or forward-mode differentiation is at work."""
    return _C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def only_vmapped() -> bool:
    """Returns whether `vmap` is at work, and no other transform of torch.func."""
    transforms = _C._functorch.get_interpreter_stack() or []
    return {each.key().name for each in transforms} == {"Vmap"}


@contextlib.contextmanager
def without_onednn() -> Iterator[None]:
    """Turns oneDNN off for the whole process, and leaves its other flags alone."""
    enabled = _C._get_mkldnn_enabled()
    _C._set_mkldnn_enabled(False)
    try:
        yield
    finally:
        _C._set_mkldnn_enabled(enabled)


# Autograd

CPP_FUNCTION = "CppFunction"  # the class name of a grad_fn that has no Python class of its own
# The number of the backward pass that is running, or -1, and whether that pass will run a node.
backward_pass_id: Callable[[], int] = _C._current_graph_task_id
will_run_node: Callable[[torch.autograd.graph.Node], bool] = _C._will_engine_execute_node
# Whether a gradient comes from `autograd.grad(is_grads_batched=True)`.
is_batched_gradient: Callable[[Tensor], bool] = _C._functorch.is_legacy_batchedtensor


def with_autograd() -> contextlib.AbstractContextManager[object]:
    """Lets autograd record inside the body of a custom operator, which runs below it."""
    return _C._SetExcludeDispatchKeyGuard(_C.DispatchKey.AutogradFunctionality, False)


@contextlib.contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    """Suspends them. Activation checkpointing counts saved tensors with these, and expects the same
    each time."""
    hooks = []
    while pair := _C._autograd._top_saved_tensors_default_hooks(True):
        hooks.append(pair)
        _C._autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for pair in reversed(hooks):
            _C._autograd._push_saved_tensors_default_hooks(*pair)


def saving_hook() -> object:
    """Returns the function that is given each tensor that autograd saves, or None."""
    return (_C._autograd._top_saved_tensors_default_hooks(True) or [None])[0]


def count_results(function: BackwardCFunction) -> int:
    """Returns how many results an autograd.Function gave, and so how many gradients it takes."""
    return len(function._input_metadata)  # type: ignore[attr-defined]


# Tensors and operators

OpOverload = torch._ops.OpOverload
ScriptMethod = _C.ScriptMethod
EXPANDED_WEIGHT = "ExpandedWeight"  # the class name of a weight under call_for_per_sample_grads
is_view: Callable[[Tensor], bool] = Tensor._is_view
# A count of the writes in place to a tensor, apart from those through `.data`.
version_of: Callable[[Tensor], int] = operator.attrgetter("_version")
# Each changes all tensors of its first list in place, in one call.
multiply_each = torch._foreach_mul_
lerp_each = torch._foreach_lerp_


def refuses_deepcopy(error: RuntimeError) -> bool:
    """Returns whether torch refused to copy a tensor that autograd computed. That error has no
    class of its own."""
    return "deepcopy" in str(error)


def mutates(overload: torch._ops.OpOverload) -> bool:
    """Returns whether the operator writes into one of its arguments."""
    return overload._schema.is_mutable


def composite_kernel(overload: torch._ops.OpOverload) -> Callable[..., Any] | None:
    """Returns torch's own definition of an operator by others, if it has one."""
    key = _C.DispatchKey.CompositeImplicitAutograd
    has_one = _C._dispatch_has_kernel_for_dispatch_key(overload.name(), key)
    return functools.partial(overload._op_dk, key) if has_one else None


def qualified_name(overload: torch._ops.OpOverload) -> str:
    """Returns the operator's name with its library and without its overload, as "aten::add"."""
    return overload._schema.name


def scan(
    step: Callable[..., tuple[Tensor, Tensor]], first: Tensor, inputs: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """Runs `step(carry, slices)` along the first axis, as a loop that torch's exporters keep.
    Returns the last carry and the stacked outputs."""
    return torch._higher_order_ops.scan(step, first, inputs)


# Modules

BatchNorm = _BatchNorm  # the base of all its kinds
# The attributes of a module that hold its tensors, and all its members, by name.
TENSOR_REGISTRIES = ("_parameters", "_buffers")
MODULE_REGISTRY = "_modules"
REGISTRIES = (*TENSOR_REGISTRIES, MODULE_REGISTRY)

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_hooks = operator.attrgetter(*_HOOKS)
_global_hooks = operator.attrgetter(*(f"_global{name}" for name in _HOOKS))


class NamedModule(nn.Module):
    """A module that torch prints by its `shown_name`, and not by its class."""

    def shown_name(self) -> str:
        raise NotImplementedError

    def _get_name(self) -> str:
        return self.shown_name()


def module_name(module: nn.Module) -> str:
    """Returns the name by which torch prints the module."""
    return module._get_name()


def script_attributes(module: torch.jit.ScriptModule) -> list[str]:
    """Returns the names of its attributes, tensors and submodules."""
    return [*module._concrete_type.get_attributes(), *module._modules.keys()]


def parameters_of(module: nn.Module) -> Mapping[str, Any]:
    """Returns the registry of its own parameters, ten times quicker to ask than its attributes."""
    return module._parameters


def children_of(module: nn.Module) -> Mapping[str, nn.Module | None]:
    """Returns the registry of its submodules, which is quicker to walk than `children()`."""
    return module._modules


def has_hooks(module: nn.Module) -> bool:
    """Returns whether it has a hook before or after its forward or its backward."""
    return any(_hooks(module))


def has_global_hooks() -> bool:
    """Returns whether such a hook is registered for all modules."""
    return any(_global_hooks(torch_module))


def forward_pre_hooks(module: nn.Module) -> list[object]:
    return list(module._forward_pre_hooks.values())


def forward_hooks(module: nn.Module) -> list[object]:
    return list(module._forward_hooks.values())


# torch's recurrent layers


def weight_names(layer: nn.RNNBase) -> list[list[str]]:
    """Returns the names of the weights of each layer and direction."""
    return layer._all_weights


def replace_weights(layer: nn.RNNBase, weights: Sequence[Mapping[str, nn.Parameter]]) -> None:
    """Gives it these parameters, for each layer and direction, in place of those that it has."""
    layer._parameters.clear()
    for direction in weights:
        for name, parameter in direction.items():
            layer.register_parameter(name, parameter)
    layer._all_weights = [list(direction) for direction in weights]
    layer._flat_weights_names = [name for direction in weights for name in direction]
    layer._init_flat_weights()


def weight_attributes(layer: nn.RNNBase) -> dict[str, object]:
    """Returns the attributes that give an uninitialised layer the present weights of this one,
    as far as `weight_names` and `parameters_of` read them."""
    layer._update_flat_weights()
    weights = dict(zip(layer._flat_weights_names, layer._flat_weights, strict=True))
    return {"_all_weights": layer._all_weights, "_parameters": weights}


# torch's own code, as the tracer's guard meets it. `tracing/purity/natives.py` explains the kinds.

TensorBase = _C.TensorBase
NATIVE_MODULE = _C
# How the names of its functions start that only read a setting.
QUERY_PREFIXES = ("is_", "_is_", "get_", "_get_", "_has_", "_are_", "_len_", "_check_")
OPERATOR_NAMESPACES = (_C._VariableFunctions, _C._nn, _C._linalg, _C._fft, _C._special)
PURE_CALLABLES = (
    TensorBase,
    _C._LegacyVariableBase,
    _C._log_api_usage_once,
    set_grad_mode,
    torch._functorch.utils.unwrap_dead_wrappers,
    *torch._tensor_classes,
)
MODULE_CALLS = (nn.Module._wrapped_call_impl, nn.Module._call_impl)  # on the way to `forward`
OPERATOR_CALLS = (OpOverload.__call__, torch._ops.OpOverloadPacket.__call__)
CACHING_FUNCTIONS = (
    torch._functorch.utils.unwrap_dead_wrappers,
    torch._library.simple_registry.find_torch_dispatch_rule,
    torch._ops._OpNamespace.__getattr__,
    torch._ops.OpOverloadPacket.__getattr__,
    RecursiveScriptModule.__getattr__,
)
# With this function torch.compile, once it has run, tags each new module. Only its names in the
# versions of torch are here, as importing it would take seconds.
MODULE_TAGGERS = ("GenerationTracker.tag", "_GenerationTracker.tag")
