import os

import pytest
import torch

KEPT_GPU_BYTES = 1 << 30

# Triton reads this when it is imported. Without a GPU, its kernels run in the interpreter.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


@pytest.fixture(scope="session", autouse=True)
def _private_state(tmp_path_factory):
    """Keeps the user's verdicts, tuning and overrides out of the tests, and the tests out of theirs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLA_DISPATCH_HOME", str(tmp_path_factory.mktemp("state")))
        for name in ("MLA_DISPATCH_DISABLE", "MLA_DISPATCH_MATRIX", "MLA_DISPATCH_CHECK"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(autouse=True)
def _shared_gpu():
    """Workers share one GPU, and torch would keep what each one's largest test took."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > KEPT_GPU_BYTES:
        torch.cuda.empty_cache()


@pytest.fixture
def device():
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
