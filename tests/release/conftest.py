import pytest


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("MLA_DISPATCH_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("MLA_DISPATCH_TUNING", raising=False)
    return tmp_path / "home"
