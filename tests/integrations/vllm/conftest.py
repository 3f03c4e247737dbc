from contextlib import contextmanager
from unittest import mock

import pytest

from tests.integrations.vllm import models


@pytest.fixture(scope="session")
def _one_rank(tmp_path_factory):
    from tests.integrations.vllm import engine

    folder = tmp_path_factory.mktemp("ranks")
    engine.join_ranks(engine.make_config(folder), folder / "rendezvous")


@pytest.fixture
def build(_one_rank, tmp_path):
    """Makes vLLM's layers from its command-line options."""
    from tests.integrations.vllm import engine

    def build(make_layer=models.fused, layers=(0, 1), width=32, **options):
        return engine.Engine(engine.make_config(tmp_path, **options), make_layer, layers, width)

    return build


@pytest.fixture
def dense_from_five_tokens(monkeypatch):
    monkeypatch.setattr("mla_dispatch.integrations.vllm.prompts.MOST_SPARSE_TOKENS", 4)


@pytest.fixture
def as_card(monkeypatch):
    """While layers are built, vLLM's checks see that CUDA card, and no DeepGEMM."""
    from vllm.v1.attention import selector

    from tests.integrations.vllm import cpu_as_cuda

    @contextmanager
    def as_card(sm):
        monkeypatch.setattr(cpu_as_cuda.Platform, "capability", cpu_as_cuda.DeviceCapability(*divmod(sm, 10)))
        monkeypatch.setattr("vllm.model_executor.layers.sparse_attn_indexer.has_deep_gemm", lambda: False)
        selector._cached_get_attn_backend.__wrapped__.cache_clear()
        with mock.patch.object(cpu_as_cuda.Platform, "is_cuda", return_value=True):
            yield

    return as_card
