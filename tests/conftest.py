import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

from tests import simulated_gpu

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
    phases=[phase for phase in Phase if phase is not Phase.explain],
)
settings.load_profile("quick")
torch.set_num_threads(1)
# Otherwise from_pretrained fetches kernels from the hub, to run in place of a model's layers.
os.environ["USE_HUB_KERNELS"] = "NO"


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    """Keep the user's cache out of the tests, and the tests out of it."""
    os.environ["TORCHQUILT_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return torch.device(request.param)


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("simulated"):
            item.add_marker("cuda")


def pytest_runtest_setup(item):
    if item.get_closest_marker("simulated") and not simulated_gpu.is_active():
        pytest.skip("needs the simulated GPU: run scripts/test-cuda.sh on a machine with no GPU")
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs CUDA: run scripts/test-cuda.sh")
