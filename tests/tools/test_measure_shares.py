import runpy
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "tools" / "measure_shares.py"


def test_a_rank_is_timed_alone_and_as_one_of_four(capsys):
    runpy.run_path(str(SCRIPT))["main"](["--worlds", "1", "4"])
    header, *rows = capsys.readouterr().out.splitlines()
    assert header.endswith("1 4 shares")
    assert rows
    assert all(len([float(time) for time in row.partition(":")[2].split()]) == 2 for row in rows)
