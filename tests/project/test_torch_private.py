"""The private APIs of torch do what rondel relies on. A failure here names the one that changed."""

import ast
import copy
import inspect
import re
import sys
import types
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_module
from torch.nn.utils import prune
from torch.overrides import TorchFunctionMode
from torchscript import needs_torchscript

from rondel import torch_private as private

aten = torch.ops.aten
SOURCE = ast.parse(Path(private.__file__).read_text("utf-8"))


class Operators(private.DispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.seen.append(operator)
        return operator(*args, **kwargs or {})


class Functions(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.seen.append(function)
        return function(*args, **kwargs or {})


def python_calls(function):
    """Returns the code of each Python function that a call enters."""
    codes, profiler = [], sys.getprofile()
    sys.setprofile(lambda frame, event, _: event == "call" and codes.append(frame.f_code))
    try:
        function()
    finally:
        sys.setprofile(profiler)
    return codes


def test_it_imports_only_torch():
    nodes = list(ast.walk(SOURCE))
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [name.name for node in nodes if isinstance(node, ast.Import) for name in node.names]
    assert {name.partition(".")[0] for name in modules} - sys.stdlib_module_names == {"torch"}


def test_every_name_has_a_test():
    names = {node.name for node in SOURCE.body if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    names |= {node.target.id for node in SOURCE.body if isinstance(node, ast.AnnAssign)}
    names |= {node.targets[0].id for node in SOURCE.body if isinstance(node, ast.Assign)}
    tested = set(re.findall(r"private\.(\w+)", Path(__file__).read_text("utf-8")))
    assert not {name for name in names - tested if not name.startswith("_")}


def test_distributions_validate_with_is_all_true():
    with Functions() as mode:
        torch.distributions.Categorical(logits=torch.zeros(2), validate_args=True)
    assert private.is_all_true in mode.seen


def test_autocast():
    assert not private.any_autocast_enabled()
    with torch.autocast("cpu"):
        assert private.any_autocast_enabled()


def test_function_modes():
    assert not private.function_mode_enabled()
    with Functions() as mode:
        assert private.function_mode_enabled()
        with private.without_function_modes():
            torch.ones(1)
    assert not mode.seen


def test_a_function_mode_is_removed_from_under_others():
    with torch.device("cpu"):
        lower = Functions().__enter__()
        with Functions() as upper:
            assert private.function_modes() == [lower, upper]
            private.remove_function_mode(lower)
            assert private.function_modes() == [upper]
    assert not private.function_mode_enabled()


def test_the_saving_hook():
    assert private.saving_hook() is None
    with torch.autograd.graph.saved_tensors_hooks(abs, repr):
        assert private.saving_hook() is abs


def test_dispatch_modes():
    assert private.count_dispatch_modes() == 0
    with Operators() as mode:
        assert private.count_dispatch_modes() == 1
        with private.without_dispatch_modes():
            torch.zeros(1)
        torch.ones(1)
    assert mode.seen == [aten.ones.default] and isinstance(mode.seen[0], private.OpOverload)
    assert not hasattr(Operators.__torch_dispatch__, "__wrapped__")  # by the compiler's guard


def test_no_grad_sets_the_grad_mode_where_a_function_mode_sees_it():
    with Functions() as mode, torch.no_grad():
        private.set_grad_mode(True)
        assert torch.is_grad_enabled()
    assert mode.seen.count(private.set_grad_mode) == 3


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@needs_torchscript
def test_jit_tracing():
    seen = [private.jit_tracing()]
    torch.jit.trace(
        lambda x: seen.append(private.jit_tracing()) or -x, torch.ones(1), check_trace=False
    )
    assert seen == [False, True]


def test_exporting():
    assert private.exporting() is False


@pytest.mark.slow
def test_an_export_is_told_from_a_compilation():
    class Signed(nn.Module):
        def forward(self, x):
            return x if private.exporting() else -x

    x = torch.ones(1)
    assert torch.compile(Signed(), backend="eager", fullgraph=True)(x) == -1
    for strict in (False, True):
        assert torch.export.export(Signed(), (x,), strict=strict).module()(x) == 1


def test_transforms():
    seen = []

    def note(x):
        seen.append((private.transformed(), private.only_vmapped()))
        return x.sum()

    note(x := torch.ones(2, 2))
    torch.vmap(note)(x)
    torch.vmap(torch.func.functionalize(note))(x)
    with forward_ad.dual_level():
        note(x)
    assert seen == [(False, False), (True, True), (True, False), (True, False)]


def test_without_onednn():
    with private.without_onednn():
        assert not torch.backends.mkldnn.enabled
    assert torch.backends.mkldnn.enabled


def test_a_backward_pass_has_a_number_and_knows_what_it_will_run():
    x, w = (torch.ones(1, requires_grad=True) for _ in "xw")
    a, b, seen = x * 2, w * 2, []
    y = a * b
    y.register_hook(
        lambda _: seen.append((private.backward_pass_id(), private.will_run_node(b.grad_fn)))
    )
    for wanted in (x, w):
        torch.autograd.grad(y, wanted, retain_graph=True)
    (first, without_w), (second, with_w) = seen
    assert private.backward_pass_id() == -1 < first != second and with_w and not without_w


def test_batched_gradients():
    x, seen = torch.ones(1, requires_grad=True), []
    (y := x * 2).register_hook(lambda gradient: seen.append(private.is_batched_gradient(gradient)))
    torch.autograd.grad(y, x, retain_graph=True)
    torch.autograd.grad(y, x, torch.ones(3, 1), is_grads_batched=True)
    assert seen == [False, True]


def test_autograd_can_record_below_itself():
    x = torch.ones(1, requires_grad=True)
    with torch._C._AutoDispatchBelowAutograd():
        assert (x * 2).grad_fn is None
        with private.with_autograd():
            assert (x * 2).grad_fn is not None


def test_saved_tensor_hooks_come_back_in_order():
    x, seen = torch.ones(1, requires_grad=True), []

    def hooks(name):
        return torch.autograd.graph.saved_tensors_hooks(lambda _: seen.append(name), lambda _: x)

    with hooks("outer"):
        with hooks("inner"):
            with private.without_saved_tensor_hooks():
                x.sin()
            x.sin()
        x.sin()
    assert seen == ["inner", "outer"]


def test_count_results():
    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x + 1, x + 2

    assert private.count_results(Twice.apply(torch.ones(1, requires_grad=True))[0].grad_fn) == 2


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@needs_torchscript
def test_torchscript():
    assert isinstance(torch.jit.trace(nn.Tanh(), torch.ones(1)).forward, private.ScriptMethod)
    unit = torch.jit.CompilationUnit("def f(x):\n  return (x * x).sin() * x\n")
    results = [unit.f(torch.ones(2, requires_grad=True)) for _ in range(3)]
    assert type(results[-1].grad_fn).__name__ == private.CPP_FUNCTION  # once it is optimised


def test_expanded_weights():
    from torch.nn.utils._per_sample_grad import call_for_per_sample_grads

    layer, seen = nn.Linear(1, 1), []
    layer.register_forward_pre_hook(lambda module, _: seen.append(type(module.weight).__name__))
    call_for_per_sample_grads(layer)(torch.ones(2, 1))
    assert seen == [private.EXPANDED_WEIGHT]


def test_views_and_versions():
    x = torch.ones(2)
    assert private.is_view(x[:1]) and not private.is_view(x)
    before = private.version_of(x)
    x[:1].add_(1)
    assert private.version_of(x) == before + 1


def test_deepcopy_refuses_a_computed_tensor():
    with pytest.raises(RuntimeError) as raised:
        copy.deepcopy(torch.ones(1, requires_grad=True) * 2)
    assert private.refuses_deepcopy(raised.value)


def test_operators_on_lists():
    tensors = [torch.ones(1), torch.full((1,), 2.0)]
    private.multiply_each(tensors, torch.tensor(4.0))
    private.lerp_each(tensors, [torch.zeros(1)] * 2, 0.25)
    assert torch.cat(tensors).tolist() == [3, 6]


def test_schemas():
    assert private.mutates(aten.add_.Tensor) and not private.mutates(aten.add.Tensor)
    assert private.qualified_name(aten.add.Tensor) == "aten::add"


def test_scan_takes_the_step_the_carry_and_the_inputs(monkeypatch):
    """Running it would start the compiler, which the ONNX test of a CRF does."""
    signature = inspect.signature(torch._higher_order_ops.scan)
    monkeypatch.setattr(torch._higher_order_ops, "scan", signature.bind)
    assert private.scan(1, 2, 3).arguments == {"combine_fn": 1, "init": 2, "xs": 3}


def test_registries():
    module = nn.Module()
    module.weight, module.child = nn.Parameter(torch.ones(1)), nn.Tanh()
    module.register_buffer("mask", torch.ones(1))
    assert [list(vars(module)[name]) for name in private.TENSOR_REGISTRIES] == [
        ["weight"],
        ["mask"],
    ]
    assert {key for name in private.REGISTRIES for key in vars(module)[name]} == {
        "weight",
        "mask",
        "child",
    }
    assert list(vars(module)[private.MODULE_REGISTRY]) == ["child"]
    assert private.parameters_of(module)["weight"] is module.weight
    assert private.children_of(module)["child"] is module.child


def test_names_of_modules():
    class Renamed(private.NamedModule):
        def shown_name(self):
            return "Other"

    assert repr(Renamed()) == "Other()" and private.module_name(Renamed()) == "Other"
    assert private.module_name(nn.Tanh()) == "Tanh"


def test_batch_norms_have_one_base():
    kinds = (nn.BatchNorm1d, nn.BatchNorm2d, nn.LazyBatchNorm1d, nn.SyncBatchNorm)
    assert all(issubclass(kind, private.BatchNorm) for kind in kinds)


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_hooks(kind, monkeypatch):
    monkeypatch.setattr(torch_module, "_global_is_full_backward_hook", None)  # which would stay set
    module = nn.Tanh()
    assert not private.has_hooks(module) and not private.has_global_hooks()
    getattr(module, f"register_{kind}_hook")(print)
    assert private.has_hooks(module)
    assert private.forward_hooks(module) == [print] * (kind == "forward")
    assert private.forward_pre_hooks(module) == [print] * (kind == "forward_pre")
    with getattr(torch_module, f"register_module_{kind}_hook")(print):
        assert private.has_global_hooks()


def test_a_recurrent_layer_runs_with_replaced_weights():
    layer, other = (nn.GRU(2, 3, bidirectional=True) for _ in range(2))
    names = private.weight_names(other)
    assert [name for each in names for name in each] == list(other.state_dict()) and len(names) == 2
    private.replace_weights(
        layer, [{name: getattr(other, name) for name in each} for each in names]
    )
    assert layer(x := torch.ones(2, 2))[0].equal(other(x)[0])
    assert layer.all_weights[1][0] is other.weight_ih_l0_reverse


def test_weight_attributes_hold_computed_weights():
    layer, blank = prune.identity(nn.GRU(2, 3), "weight_hh_l0"), object.__new__(nn.GRU)
    vars(blank).update(private.weight_attributes(layer))
    assert private.weight_names(blank) == private.weight_names(layer)
    assert private.parameters_of(blank)["weight_hh_l0"] is layer.weight_hh_l0


def test_where_torchs_native_functions_lie():
    assert vars(private.TensorBase)["add"] is torch.Tensor.add
    members = [getattr(each, name) for each in private.OPERATOR_NAMESPACES for name in dir(each)]
    operators = torch.tanh, nn.functional.linear, torch.linalg.solve, torch.fft.rfft
    native = {member for member in members if isinstance(member, types.BuiltinFunctionType)}
    assert {*operators, torch.special.expit} <= native
    for query in (torch.is_grad_enabled, torch.get_default_dtype, private.count_dispatch_modes):
        assert getattr(private.NATIVE_MODULE, query.__name__) is query
        assert query.__name__.startswith(private.QUERY_PREFIXES)
    assert (
        all(map(callable, private.PURE_CALLABLES)) and torch.FloatTensor in private.PURE_CALLABLES
    )


def test_the_python_that_torch_runs_around_a_call():
    module, x = nn.Identity(), torch.ones(1)
    around = [call.__code__ for call in private.MODULE_CALLS]
    assert python_calls(lambda: module(x))[1:] == [*around, nn.Identity.forward.__code__]
    overload, packet = aten.neg.default, aten.neg
    entered = python_calls(lambda: (overload(x), packet(x)))
    assert {call.__code__ for call in private.OPERATOR_CALLS} <= set(entered)
    assert all(map(callable, private.CACHING_FUNCTIONS))


def test_the_compiler_has_the_function_that_tags_modules():
    """It is read and not imported, which takes seconds."""
    source = (Path(torch.__file__).parent / "_dynamo/mutation_guard.py").read_text("utf-8")
    classes = [node for node in ast.parse(source).body if isinstance(node, ast.ClassDef)]
    methods = {f"{c.name}.{getattr(member, 'name', '')}" for c in classes for member in c.body}
    assert methods.intersection(private.MODULE_TAGGERS)


def test_a_composite_operator_is_taken_apart_by_its_own_kernel():
    x, kernel = torch.ones(2), private.composite_kernel(aten.square.default)
    with torch.inference_mode(), Operators() as mode:
        assert kernel(x + 1).tolist() == [4, 4]
    assert aten.pow.Tensor_Scalar in mode.seen
    assert private.composite_kernel(aten.add.Tensor) is None


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@needs_torchscript
def test_a_scripted_module_lists_its_attributes():
    module = torch.jit.script(nn.Sequential(nn.BatchNorm1d(2)))
    assert "0" in private.script_attributes(module)
    assert {"weight", "running_mean"} <= {*private.script_attributes(getattr(module, "0"))}
