"""A file of each format that the release stored opens whole, and has the effect that it had."""

import json
from importlib import metadata

import pytest

import mla_dispatch as md
from mla_dispatch.cli import main
from mla_dispatch.probing.verdicts import store_verdict
from tests.release.frozen import ALL_BUT_TORCH, ENVIRONMENT, FILES, MATRIX, cpu_plan, doctor, lost, read, routes_of

ROUTES = read("routes.json")


def unversioned(document):
    """A file may be migrated as it opens, so its format's number may rise."""
    kept = {key: value for key, value in document.items() if key != "version"}
    return kept | {"environment": unversioned(kept["environment"])} if "environment" in kept else kept


def recorded_on(sm, folder):
    environment = read("environment.json")
    environment["gpu"]["sm"] = sm
    (folder / "environment.json").write_text(json.dumps(environment))
    return folder / "environment.json"


@pytest.mark.parametrize("case", ROUTES)
def test_the_matrix_chooses_as_it_did(case, tmp_path, capsys):
    sm, *options = case.split()
    report = doctor(capsys, "--env", recorded_on(int(sm), tmp_path), "--matrix", MATRIX, *options)
    assert not lost(ROUTES[case], routes_of(report))


def test_the_environment_opens_whole():
    environment = md.Environment.from_json(ENVIRONMENT.read_text())
    assert not lost(unversioned(read("environment.json")), json.loads(environment.to_json()))


def test_the_report_replays_with_its_question_verdicts_and_tuning(capsys):
    released, replayed = read("report.json"), doctor(capsys, "--env", FILES / "report.json", "--matrix", MATRIX)
    parts = ("environment", "question", "tuning", "ops", "batch_routes", "cache_format", "index_format", "cudagraph")
    assert not lost(unversioned({part: released[part] for part in parts}), replayed)


def test_the_reports_tuning_and_verdict_hold_under_the_shipped_matrix(capsys):
    routes = routes_of(doctor(capsys, "--env", FILES / "report.json"))
    assert routes["attend"].startswith("triton-attend")
    assert "up to 2," in routes["attend"]
    assert "cuda-top-k" not in routes["top_k"]


def test_benchmark_results_open_whole_and_render(tmp_path):
    assert main(["bench", "--from", str(FILES / "bench.json"), "--out", str(tmp_path)]) == 0
    released = read("bench.json")
    assert not lost(unversioned(released), json.loads((tmp_path / "results.json").read_text()))
    page = (tmp_path / "results.md").read_text()
    assert all(entry["name"] in page for result in released["results"] for entry in result["measurements"])


@pytest.mark.parametrize("matrix", [MATRIX, None], ids=["released matrix", "shipped matrix"])
def test_the_tuning_is_found_and_followed_unless_it_is_turned_off(matrix, home, monkeypatch):
    def explained():
        environment = md.Environment.from_json(ENVIRONMENT.read_text())
        return cpu_plan(environment=environment, matrix=matrix, disable=ALL_BUT_TORCH[:-1]).explain()

    untuned = explained()
    (file,) = (FILES / "tuning").iterdir()
    (home / "tuning").mkdir(parents=True)
    (home / "tuning" / file.name).write_bytes(file.read_bytes())
    # Timings hold for one version of each package, ours too.
    version = metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: "0.1.0" if name == "mla-dispatch" else version(name))
    changed = "\n".join(set(explained().splitlines()) - set(untuned.splitlines()))
    assert "torch-top-k" in changed
    assert "torch-attend" in changed
    monkeypatch.setenv("MLA_DISPATCH_TUNING", "off")
    assert explained() == untuned


def test_the_verdict_opens_whole_and_rules_its_kernel_out(home, capsys):
    # A verdict holds for one installation, so take this one's folder and stamp from a verdict that it writes.
    store_verdict(md.probe("cpu"), md.Environment.from_json(ENVIRONMENT.read_text()).verdicts[0])
    (file,) = (home / "verdicts").rglob("*.json")
    released = read("verdict.json")
    file.write_text(json.dumps(released | {"build": json.loads(file.read_text())["build"]}))

    report = doctor(capsys, "--device", "cpu", "--disable", ",".join(ALL_BUT_TORCH), status=1)
    assert not lost([released["verdict"]], report["environment"]["verdicts"])
    assert [op for op, bands in report["ops"].items() if not bands] == ["attend"]
