"""The doctor on whole models: each kind of layer, and whether the cache fits."""

import pytest

import mla_dispatch as md
from mla_dispatch.model_config import PRESETS
from tests.cli.test_doctor import save
from tests.release.frozen import FILES

FP8 = ("--kv-cache-dtype", "fp8")
V4 = ("--model", "deepseek-v4-flash")


@pytest.mark.parametrize(
    ("options", "per_token"),
    [
        (FP8, 61 * (656 + 132)),
        ((*FP8, "--tp", 8), 61 * (656 + 132)),  # every rank holds the whole cache
        (("--kv-cache-dtype", "bf16"), 61 * (1152 + 132)),
        ((*FP8, "--model", "glm-5"), 78 * (656 + 132)),
    ],
)
def test_the_bytes_of_a_token_and_of_a_request(doctor, options, per_token):
    memory = doctor("--arch", "H100", *options, "--max-context", "128k", "--json")["memory"]
    assert (memory["bytes_per_token"], memory["bytes_per_request"]) == (per_token, per_token * 131072)


def test_a_request_takes_what_its_caches_allocate(doctor, tmp_path):
    config = {**PRESETS["glm-5"], "num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]}
    file = save(tmp_path / "config.json", config)
    plan = md.plan(md.ModelSpec.from_config(file), "fp8", device="cpu", max_context=130)
    cache = plan.allocate_cache(3)
    memory = doctor("--model", file, *FP8, "--max-context", 130, "--json")["memory"]
    assert memory["bytes_per_request"] == 3 * cache.kv.nbytes + 2 * cache.index.nbytes


def test_compressed_layers_count_their_entries_and_windows(doctor):
    memory = doctor("--arch", "H100", *V4, *FP8, "--max-context", "1M", "--json")["memory"]
    per_token = 21 * (584 + 132) / 4 + 20 * 584 / 128
    assert memory["bytes_per_token"] == pytest.approx(per_token, abs=1)
    assert memory["bytes_per_request"] == per_token * 2**20 + 43 * 128 * 584


@pytest.mark.parametrize(("size", "requests"), [("40G", 6), ("40 GiB", 6), ("40gb", 6), ("0.5T", 87), ("512M", 0)])
def test_how_many_requests_fit(doctor, size, requests):
    options = ("--arch", "H100", *FP8, "--memory", size)
    assert doctor(*options, "--json")["memory"]["requests"] == requests
    text = doctor(*options)
    assert "48,068 bytes a token, 5.87 GiB a request" in text
    assert f"{requests} at full context fit in" in text
    assert ("no request's cache fits" in text) == (not requests)


def test_a_size_needs_its_unit(doctor):
    assert "with its unit" in doctor("--memory", "40", status=2)


def test_without_a_size_the_whole_gpu_is_counted(doctor):
    text = doctor("--env", FILES / "environment.json", *FP8)
    assert "13 at full context fit in 79" in text
    assert "the whole GPU" in text


def test_a_config_that_does_not_count_its_layers_has_no_figure(doctor, tmp_path):
    file = save(tmp_path / "config.json", {**PRESETS["glm-5"], "num_hidden_layers": None})
    assert doctor("--model", file, "--json")["memory"] is None
    assert "num_hidden_layers" in doctor("--model", file)


def test_each_kind_of_layer_is_routed_and_shown_and_replays(doctor, tmp_path):
    report = doctor("--arch", "sm89", *V4, "--tp", 4, "--json")
    kinds = report["layer_kinds"]
    assert [(len(kind["layers"]), "top_k" in kind["ops"]) for kind in kinds] == [(2, False), (21, True), (20, False)]
    assert report["ops"] == kinds[1]["ops"]
    file = save(tmp_path / "report.json", report)
    assert doctor("--env", file, "--json") == report
    text = doctor("--env", file)
    assert all(kind["name"] in text for kind in kinds)
    assert len(text.splitlines()) <= 60

    for source in (("--env", file), ("--arch", "sm89", *V4, "--tp", 4)):
        one = doctor(*source, "--layer", 0, "--json")
        assert (one["layer_kinds"], one["ops"], one["memory"]) == (kinds[:1], kinds[0]["ops"], report["memory"])
    assert "does not describe layer 99" in doctor("--env", file, "--layer", 99, status=2)


def test_a_kind_that_nothing_serves_fails_the_gate(doctor, tmp_path):
    report = doctor("--arch", "sm89", *V4, "--json")
    on_the_window_alone = {"rule": "torch-attend", "module": None, "passed": False, "shape": {"topk": 128}}
    report["environment"]["verdicts"] = [on_the_window_alone]
    replayed = doctor("--env", save(tmp_path / "report.json", report), "--backend", "attend=torch", "--json", status=1)
    assert replayed["ops"]["attend"]
    assert replayed["faults"] == ["no kernel can run attend"]
