"""The settings under which a step is tried out, so that the user's program does not notice."""

import contextlib
import threading
from collections.abc import Iterator

import torch

from rondel.torch_private import without_dispatch_modes, without_onednn, without_saved_tensor_hooks

_SETTINGS_LOCK = threading.RLock()


@contextlib.contextmanager
def trial() -> Iterator[None]:
    """Hides a step from every observer of operators or of saved tensors."""
    differentiated = torch.is_grad_enabled()
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(differentiated),
        without_dispatch_modes(),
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
def plain_operators() -> Iterator[None]:
    """Turns torch's fused paths off. Otherwise an nn.LSTM or an attention in a cell would be one
    opaque operator, and TorchScript would change its graph as it warms up. The settings are the
    whole process's."""
    with _SETTINGS_LOCK, torch.jit.optimized_execution(False), without_onednn():
        flash = torch.backends.cuda.flash_sdp_enabled()
        torch.backends.cuda.enable_flash_sdp(False)  # which also governs the CPU
        try:
            yield
        finally:
            torch.backends.cuda.enable_flash_sdp(flash)
