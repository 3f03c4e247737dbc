"""The commands keep their flags, exit codes and JSON keys, and the variables their meanings."""

import argparse
import json
import sys
from unittest import mock

import pytest
import torch

from mla_dispatch.cli import main
from mla_dispatch.errors import ConfigError, InputError, MatrixError
from mla_dispatch.integrations import vllm
from tests.release.frozen import ALL_BUT_TORCH, ENVIRONMENT, FILES, MATRIX, cpu_plan, doctor, keys_of, lost, read

COMMANDS = read("commands.json")
ON_TORCH = ["--device", "cpu", "--disable", ",".join(ALL_BUT_TORCH)]


def flags_of(command):
    """What the parser that `main` builds for this command takes."""
    stop = mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit)
    with stop as parse, pytest.raises(SystemExit):
        main([command])
    commands = next(action for action in parse.call_args.args[0]._actions if action.dest == "command")
    flags = {}
    for action in commands.choices[command]._actions:
        takes = {"values": action.nargs, "required": action.required}
        takes["repeats"] = isinstance(action, argparse._AppendAction)
        if action.choices:
            takes["choices"] = dict.fromkeys(action.choices, True)
        if isinstance(action.default, list | tuple):
            takes["default"] = dict.fromkeys(action.default, True)
        elif action.default is not None:
            takes["default"] = str(action.default)
        flags |= dict.fromkeys(action.option_strings or [action.dest], takes)
    return flags


@pytest.mark.parametrize("command", COMMANDS["flags"])
def test_a_command_keeps_its_flags(command):
    released, flags = COMMANDS["flags"][command], flags_of(command)
    for name, takes in released.items():
        if "choices" not in flags.get(name, takes):  # it now takes any value
            takes.pop("choices", None)
    assert not lost(released, flags)
    assert not [name for name in flags.keys() - released.keys() if flags[name]["required"]]


def test_the_doctor_keeps_its_defaults(capsys):
    assert not lost(COMMANDS["default question"], doctor(capsys, "--env", ENVIRONMENT)["question"])


def status_of(arguments):
    try:
        return main(list(map(str, arguments)))
    except SystemExit as stop:
        return stop.code


@pytest.mark.parametrize(
    ("status", "arguments"),
    [
        (0, ["--version"]),
        (0, ["matrix", MATRIX]),
        (0, ["doctor", *ON_TORCH]),
        (0, ["tune", "--device", "cpu", "--reset"]),
        (1, ["doctor", *ON_TORCH, "--strict"]),
        (1, ["doctor", "--env", ENVIRONMENT, "--disable", ",".join([*ALL_BUT_TORCH, "torch"])]),
        (2, []),
        (2, ["doctor", "--tp", "0"]),
        (2, ["doctor", "--env", "missing.json"]),
        (2, ["demo", "--model", "missing"]),
        (2, ["matrix", "missing.yaml"]),
        (2, ["bench", "--from", "missing.json"]),
    ],
)
def test_exit_codes(status, arguments):
    assert status_of(arguments) == status


def test_a_wrong_answer_in_a_benchmark_exits_with_1(tmp_path):
    results = read("bench.json")
    results["results"][0]["measurements"][-1]["status"] = "wrong"
    (tmp_path / "wrong.json").write_text(json.dumps(results))
    assert status_of(["bench", "--from", tmp_path / "wrong.json", "--out", tmp_path]) == 1


@pytest.mark.parametrize(("status", "cause"), [(130, KeyboardInterrupt), (141, BrokenPipeError)])
def test_exit_codes_of_a_command_cut_short(status, cause, tmp_path, monkeypatch):
    with (tmp_path / "stdout").open("w") as file, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", mock.Mock(write=mock.Mock(side_effect=cause), fileno=file.fileno))
        assert main(["matrix", "--format", "jobs"]) == status


def test_the_reports_keys_are_kept(capsys):
    report = doctor(capsys, "--env", FILES / "report.json", "--matrix", MATRIX)
    assert keys_of(read("report.json")) <= keys_of(report)


def test_the_keys_of_a_verification_are_kept(capsys):
    report = doctor(capsys, *ON_TORCH, "--verify", "--tp", 16)
    assert set(COMMANDS["verify keys"]) <= keys_of(report["verify"])


def test_the_keys_of_benchmark_results_are_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("MLA_DISPATCH_DISABLE", ",".join(ALL_BUT_TORCH))
    cells = ["--suites", "attend", "--cells", "cache=fp8", "heads=16", "tokens=1"]
    assert status_of(["bench", "--device", "cpu", *cells, "--repeats", 1, "--out", tmp_path]) == 0
    released, results = read("bench.json"), json.loads((tmp_path / "results.json").read_text())
    assert released.keys() <= results.keys()
    assert keys_of(released["results"][0]) <= keys_of(results["results"])


def test_the_matrix_lists_its_jobs_as_it_did(capsys):
    assert status_of(["matrix", MATRIX, "--format", "github"]) == 0
    assert json.loads(capsys.readouterr().out) == {"sm": [90, 100, 103, 120, 121]}


# test_stored_files.py holds MLA_DISPATCH_HOME and MLA_DISPATCH_TUNING.
def test_the_variable_that_disables(monkeypatch, capsys):
    monkeypatch.setenv("MLA_DISPATCH_DISABLE", ",".join(ALL_BUT_TORCH))
    ops = doctor(capsys, "--env", ENVIRONMENT)["ops"]
    assert {band["backend"] for bands in ops.values() for band in bands} == {"torch"}


def test_the_variable_that_names_a_matrix(monkeypatch):
    monkeypatch.setenv("MLA_DISPATCH_MATRIX", "missing.yaml")
    with pytest.raises(MatrixError, match=r"missing\.yaml"):
        cpu_plan()


def test_the_variable_that_checks(monkeypatch):
    monkeypatch.setenv("MLA_DISPATCH_CHECK", "1")
    plan = cpu_plan()
    with pytest.raises(InputError, match="slot"):
        plan.write(plan.allocate_cache(1), None, None, torch.ones(2, 128).bfloat16(), torch.tensor([5, 5]))


def test_the_variable_that_turns_the_vllm_plugin_on(monkeypatch):
    if vllm.status() is not None:
        pytest.skip("vLLM is installed, and the plugin would change it for the other tests")
    monkeypatch.delenv("MLA_DISPATCH_VLLM", raising=False)
    vllm.register()
    monkeypatch.setenv("MLA_DISPATCH_VLLM", "1")
    with pytest.raises(ConfigError, match="vLLM is not installed"):
        vllm.register()
