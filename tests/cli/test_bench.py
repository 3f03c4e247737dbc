import pytest

from mla_dispatch.bench.grids import SUITES
from mla_dispatch.bench.results import Report
from mla_dispatch.bench.runner import Runner
from mla_dispatch.cli import main

QUICK = ["bench", "--device", "cpu", "--repeats", "1"]


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_every_suite_runs_is_checked_and_renders_again(tmp_path):
    assert main(QUICK) == 0
    folder = tmp_path / "bench-results"
    report = Report.load(folder / "results.json")
    assert {result.cell.suite for result in report.results} == set(SUITES)
    assert all(result.time_of(result.chosen) for result in report.results)
    assert main(["bench", "--from", str(folder / "results.json"), "--out", "again"]) == 0
    assert (tmp_path / "again/results.md").read_bytes() == (folder / "results.md").read_bytes()


def test_without_matplotlib_the_advice_names_a_package_that_an_index_has(monkeypatch, capsys):
    monkeypatch.setattr("mla_dispatch.cli.bench.find_spec", lambda name: None)
    assert main([*QUICK, "--suites", "write"]) == 0
    assert "pip install matplotlib" in capsys.readouterr().out


def test_compile_only_checks_and_writes_nothing(tmp_path, capsys):
    assert main([*QUICK, "--compile-only", "--suites", "top_k"]) == 0
    assert "torch-top-k ok" in capsys.readouterr().out
    assert not list(tmp_path.iterdir())


def test_other_processes_compile_first(tmp_path, capsys):
    assert main([*QUICK, "--jobs", "2", "--suites", "write"]) == 0
    assert "Compiling in" in capsys.readouterr().out
    assert len(Report.load(tmp_path / "bench-results/results.json").results) == 2


def test_an_interrupted_run_keeps_its_finished_cells(tmp_path, monkeypatch):
    measure = Runner.measure

    def interrupted(self, cell, announce):
        if cell.shape["requests"] == 2:
            raise KeyboardInterrupt
        return measure(self, cell, announce)

    monkeypatch.setattr(Runner, "measure", interrupted)
    assert main([*QUICK, "--suites", "top_k"]) == 130
    assert len(Report.load(tmp_path / "bench-results/results.json").results) == 1


def test_a_wrong_answer_fails_the_command(monkeypatch, capsys):
    monkeypatch.setattr("mla_dispatch.backends.torch_ops.write", lambda binding: lambda *arguments: None)
    assert main([*QUICK, "--suites", "write"]) == 1
    assert "torch-write WRONG" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--out", "file/below"], "--out"),
        (["--cells", "heads=x"], "positive integer"),
        (["--from", "no"], "cannot read"),
    ],
)
def test_bad_arguments_get_one_clear_line(tmp_path, capsys, arguments, message):
    (tmp_path / "file").touch()
    assert main([*QUICK, *arguments]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.gpu
def test_every_rule_is_timed_from_a_graph_above_its_floor(tmp_path):
    shapes = ["cache=fp8", "heads=16", "tokens=8", "requests=2", "context=8K", "index_heads=64", "next_n=1"]
    assert main(["bench", "--suites", "attend", "scores", "--cells", *shapes, "--skip", "bare-flashinfer*"]) == 0
    for result in Report.load(tmp_path / "bench-results/results.json").results:
        timed = [entry for entry in result.measurements if entry.kind == "own"]
        assert timed
        assert all(entry.method == "graph" and entry.microseconds > result.floor for entry in timed)
