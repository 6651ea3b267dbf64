import shutil

import pytest


@pytest.fixture(autouse=True)
def _gpu():
    if not (shutil.which("nvidia-smi") and shutil.which("nvcc")):
        pytest.skip("needs an NVIDIA GPU and nvcc")
