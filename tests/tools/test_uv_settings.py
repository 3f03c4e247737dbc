import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "tools" / "uv_settings.py"


def test_pips_configuration_reaches_uv(tmp_path):
    pytest.importorskip("pip")
    config = tmp_path / "pip.conf"
    config.write_text(
        "[global]\nindex-url = file:///global\nfind-links = /unused\n[install]\nindex-url = file:///it's\n"
    )
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PIP_", "UV_"))}
    environment |= {"PIP_CONFIG_FILE": str(config), "PIP_FIND_LINKS": "/a /b", "UV_INDEX_STRATEGY": "first-index"}
    show = 'eval "$("$0" "$1")"; printenv UV_DEFAULT_INDEX UV_FIND_LINKS UV_INDEX_STRATEGY'
    shown = subprocess.check_output(["bash", "-c", show, sys.executable, SCRIPT], env=environment, text=True)
    assert shown.split() == ["file:///it's", "/a,/b", "first-index"]
