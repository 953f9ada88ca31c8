"""The settings under which a step is tried out, so that the user's program does not notice."""

import contextlib
import threading
from collections.abc import Iterator

import torch
from torch.utils._python_dispatch import _disable_current_modes

_SETTINGS_LOCK = threading.RLock()
_AUTOGRAD = torch._C._autograd


@contextlib.contextmanager
def trial() -> Iterator[None]:
    """No observer of operators or of saved tensors sees a trial."""
    differentiated = torch.is_grad_enabled()
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(differentiated),
        _disable_current_modes(),
        without_saved_tensor_hooks(),
        plain_operators(),
    ):
        yield


@contextlib.contextmanager
def keeping_the_seed() -> Iterator[None]:
    state = torch.get_rng_state()
    try:
        yield
    finally:
        torch.set_rng_state(state)


@contextlib.contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    """Activation checkpointing counts saved tensors with these, and expects the same each time."""
    hooks = []
    while pair := _AUTOGRAD._top_saved_tensors_default_hooks(True):
        hooks.append(pair)
        _AUTOGRAD._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for pair in reversed(hooks):
            _AUTOGRAD._push_saved_tensors_default_hooks(*pair)


@contextlib.contextmanager
def plain_operators() -> Iterator[None]:
    """Otherwise an nn.LSTM or an attention in a cell would be one opaque operator, and
    TorchScript would change its graph as it warms up. The settings are the whole process's."""
    with _SETTINGS_LOCK, torch.jit.optimized_execution(False):
        onednn, flash = torch._C._get_mkldnn_enabled(), torch.backends.cuda.flash_sdp_enabled()
        torch._C._set_mkldnn_enabled(False)
        torch.backends.cuda.enable_flash_sdp(False)  # which also governs the CPU
        try:
            yield
        finally:
            torch._C._set_mkldnn_enabled(onednn)
            torch.backends.cuda.enable_flash_sdp(flash)
