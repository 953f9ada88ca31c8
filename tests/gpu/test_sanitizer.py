"""The tests marked `sanitized`, again under NVIDIA's compute-sanitizer."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from triton_rig import needs_gpu

CLEAN = {
    "memcheck": "ERROR SUMMARY: 0 errors",
    "racecheck": "RACECHECK SUMMARY: 0 hazards",
    "synccheck": "ERROR SUMMARY: 0 errors",
}


@needs_gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("tool", CLEAN)
def test_it_finds_nothing(tool):
    sanitizer = ["compute-sanitizer", "--tool", tool, "--kernel-name", "kns=through_time"]
    tests = ["--noconftest", "-pno:cacheprovider", "-m", "sanitized", Path(__file__).parent]
    done = subprocess.run(
        [*sanitizer, "--error-exitcode", "9", sys.executable, "-m", "pytest", *tests],
        # In a block of torch's cache, an access past a tensor's end would be valid.
        env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if "Device not supported" in done.stdout:  # as inside gVisor
        pytest.skip("compute-sanitizer does not support this device")
    assert done.returncode == 0 and CLEAN[tool] in done.stdout, done.stdout[-5000:]
