import json
from importlib import import_module

import pytest

from mla_dispatch.cli import main


@pytest.fixture
def doctor(capfd, monkeypatch, tmp_path):
    """Runs the command, and gives its report, its text or its complaint."""
    monkeypatch.setenv("MLA_DISPATCH_HOME", str(tmp_path / "state"))
    for module in ("triton", "cuda.bindings"):  # or each run would start a process to import them
        import_module(module)

    def run(*arguments, status=0):
        try:
            actual = main(["doctor", *map(str, arguments)])
        except SystemExit as stop:
            actual = stop.code
        printed = capfd.readouterr()
        assert actual == status, printed
        return printed.err if status == 2 else json.loads(printed.out) if "--json" in arguments else printed.out

    return run
