import json
from pathlib import Path

from mla_dispatch.cli import main

SMALL = Path(__file__).parent.parent / "matrix" / "small_matrix.yaml"


def printed(capsys, *arguments):
    assert main(["matrix", *map(str, arguments)]) == 0
    return capsys.readouterr().out


def test_the_shipped_matrix_has_a_job_for_each_supported_architecture(capsys):
    assert printed(capsys, "--format", "jobs").split() == ["80", "86", "89", "90", "100", "103", "120", "121"]


def test_a_claim_about_another_gpu_adds_a_job_to_back_it(capsys, tmp_path):
    file = tmp_path / "m.yaml"
    file.write_text(SMALL.with_name("small_version1.yaml").read_text().replace("120: compiled", "89: compiled"))
    assert json.loads(printed(capsys, file, "--format", "github")) == {"sm": [89, 90, 120]}


def test_the_support_page_says_how_far_each_rule_was_checked(capsys):
    page = printed(capsys, SMALL, "--format", "markdown")
    assert "| attend | wide | ran | - | - |" in page
    assert "| attend | narrow | ran | compiled | unchecked, SM80+ |" in page
    assert "| sm90 | wide, with `num_heads` from 64<br>wide, with `tokens` from 129<br>narrow<br>" in page
    assert "| `cuda-bindings==13.1.0` with `torch<2.12` on SM90 | fails its first call |" in page


def test_a_narrow_terminal_cuts_no_cell_short(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    assert "attend narrow ran compiled unchecked, SM80+" in " ".join(printed(capsys, SMALL).split())


def test_a_bad_file_exits_2_and_names_the_rule(capsys, tmp_path):
    file = tmp_path / "m.yaml"
    file.write_text(SMALL.read_text().replace("triton.attend", "nope"))
    assert main(["matrix", str(file)]) == 2
    assert "rule narrow: code: unknown attend kernel 'nope'" in capsys.readouterr().err
