"""What rondel's stand-ins for torch's modules share: packed weights, and an answer to the tools
that know torch's modules by their class."""

import warnings
from typing import NoReturn

import torch
from torch import Tensor, nn

from rondel.backends.packed import PackedWeights
from rondel.errors import RondelError, RondelWarning
from rondel.nn.recast import as_torch, check_restorable
from rondel.torch_private import EXPANDED_WEIGHT
from rondel.tracing.structure import Tree

_THOPS_COUNT = "total_ops"  # a buffer, and in Ultralytics' fork a plain attribute


def needs_torchs_layers(tool: str) -> NoReturn:
    raise RondelError(
        f"{tool} needs torch's own recurrent layers; call rondel.restore(model) first"
    )


def _warn_of_thop() -> None:
    message = "thop counts rondel's layers as 0; call rondel.restore(model) first"
    warnings.warn(message, RondelWarning, stacklevel=3)


def check_call(layer: nn.Module, weight: Tensor) -> None:
    """Warns of, or refuses, the tools that show only once the layer runs."""
    if _THOPS_COUNT in vars(layer):
        _warn_of_thop()
    if type(weight).__name__ == EXPANDED_WEIGHT:
        needs_torchs_layers("call_for_per_sample_grads")


class Accelerated(nn.Module):
    __jit_unused_properties__ = ["qconfig"]  # noqa: RUF012

    _packed: PackedWeights | None = None

    @property
    def qconfig(self) -> object:
        """torch's quantisation sets this on every module, and then passes over unknown ones."""
        if "qconfig" not in vars(self):
            raise AttributeError("qconfig")
        return vars(self)["qconfig"]

    @qconfig.setter
    def qconfig(self, value: object) -> None:
        vars(self)["qconfig"] = value
        warnings.warn(
            "torch's quantisation leaves rondel's layers as they are; call rondel.restore(model) "
            "first, or take rondel.freeze(model, weights='int8')",
            RondelWarning,
            stacklevel=2,
        )

    @qconfig.deleter
    def qconfig(self) -> None:
        del vars(self)["qconfig"]

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        if name == _THOPS_COUNT:
            _warn_of_thop()
        super().register_buffer(name, tensor, persistent)

    def __setattr__(self, name: str, value: Tensor | nn.Module) -> None:
        if name == "ft_compute_sample_grad":  # which Opacus gives to modules that it does not know
            needs_torchs_layers("Opacus")
        super().__setattr__(name, value)

    def __prepare_scriptable__(self) -> nn.Module:
        """TorchScript cannot call the kernels, so torch.jit.script gets torch's module."""
        check_restorable("the layer", self)
        return as_torch(self, copy=True)


def through_fx(module: nn.Module, input: torch.fx.Proxy, *rest: object, **options: object) -> Tree:
    """Adds the module to the graph as one node, as torch.fx takes torch's own."""
    tracer = input.tracer
    if not isinstance(tracer, torch.fx.Tracer) or module is tracer.root:
        raise RondelError("torch.fx traces a model around a recurrent layer, not the layer itself")
    keywords = {name: value for name, value in options.items() if value is not None}
    return tracer.create_proxy(
        "call_module", tracer.path_of_module(module), (input, *rest), keywords
    )
