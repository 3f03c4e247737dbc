import pytest
import yaml

import mla_dispatch as md
from mla_dispatch.bench.runner import Runner
from mla_dispatch.cli import main
from mla_dispatch.matrix.loading import load_matrix

TUNE = ["tune", "--device", "cpu", "--tp", "16", "--max-tokens", "8", "--context", "128", "--repeats", "1"]


@pytest.fixture(autouse=True)
def _own_state(tmp_path, monkeypatch):
    monkeypatch.setenv("MLA_DISPATCH_HOME", str(tmp_path / "state"))


@pytest.fixture
def rival(tmp_path, monkeypatch):
    """Gives top_k a second CPU rule. Both really run; `speed(tokens)` then sets their times."""

    def install(speed, status="ok", **fields):
        matrix = load_matrix(None).model_dump(mode="json", by_alias=True, exclude_defaults=True)
        rules = matrix["kernels"]["top_k"]
        rules.append({**rules[-1], "id": "rival", "checked": {}, **fields})
        cpu = matrix["architectures"]["cpu"]
        cpu["top_k"] = [*cpu["top_k"], "rival"]
        (tmp_path / "matrix.yaml").write_text(yaml.safe_dump(matrix))
        monkeypatch.setenv("MLA_DISPATCH_MATRIX", str(tmp_path / "matrix.yaml"))
        measure = Runner.measure

        def with_set_times(self, cell, announce):
            result = measure(self, cell, announce)
            usual, other = result.measurements
            time = 100 / speed(cell.size("requests")) if status == "ok" else None
            entries = (
                usual.model_copy(update={"microseconds": 100}),
                other.model_copy(update={"microseconds": time, "status": status}),
            )
            return result.model_copy(update={"measurements": entries})

        monkeypatch.setattr(Runner, "measure", with_set_times)

    return install


def planned(tensor_parallel=16):
    plan = md.plan(md.ModelSpec.from_config("deepseek-v3.2", tensor_parallel), device="cpu", max_context=128)
    return [(band.rule.id, band.max_tokens) for band in plan._decision.routes["top_k"]]


UNTUNED = [("torch-top-k", None)]


def test_a_plan_follows_the_measured_crossover_until_it_is_reset(rival):
    rival(lambda tokens: 2 if tokens >= 4 else 0.5)
    assert main([*TUNE, "--dry-run"]) == 0
    assert planned() == UNTUNED
    assert main(TUNE) == 0
    assert planned() == [("torch-top-k", 2), ("rival", 8), ("torch-top-k", None)]
    assert planned(tensor_parallel=8) == UNTUNED
    assert main([*TUNE, "--reset"]) == 0
    assert planned() == UNTUNED


@pytest.mark.parametrize(
    ("speed", "fields", "status"), [(1.02, {}, 0), (2, {"cudagraph": False}, 0), (2, {"status": "wrong"}, 1)]
)
def test_a_rival_that_is_barely_faster_uncapturable_or_wrong_does_not_win(rival, speed, fields, status):
    rival(lambda tokens: speed, **fields)
    assert main(TUNE) == status
    assert planned() == UNTUNED


def test_with_no_choice_nothing_is_saved(tmp_path, capsys):
    assert main(TUNE) == 0
    assert "Nothing to tune" in capsys.readouterr().out
    assert not list(tmp_path.rglob("*.json"))


def test_an_unwritable_home_is_reported(tmp_path, capsys):
    (tmp_path / "state").touch()
    assert main(TUNE) == 2
    assert "MLA_DISPATCH_HOME" in capsys.readouterr().err
