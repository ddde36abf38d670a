import pytest

from tests.cuda import emulator
from tests.gpu.hardware import on_gpu


@pytest.fixture
def shim():
    """The emulated GPU's state, with the ``cuda`` back end forced."""
    with emulator.forced() as state:
        yield state


@pytest.fixture(params=[pytest.param("emulated", marks=pytest.mark.slow), "hardware"])
def device(request):
    """Where to put tensors for the CUDA kernels."""
    with emulator.forced() if request.param == "emulated" else on_gpu("cuda"):
        yield "cpu" if request.param == "emulated" else "cuda"
