import pytest


@pytest.fixture(scope="session")
def _one_rank(tmp_path_factory):
    from tests.integrations.vllm import engine

    folder = tmp_path_factory.mktemp("ranks")
    engine.join_ranks(engine.make_config(folder), folder / "rendezvous")


@pytest.fixture
def build(_one_rank, tmp_path):
    """Makes vLLM's layers from its command-line options."""
    from tests.integrations.vllm import engine

    def build(fused=True, layers=(0, 1), **options):
        return engine.Engine(engine.make_config(tmp_path, **options), fused, layers)

    return build
