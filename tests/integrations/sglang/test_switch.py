"""These need no SGLang."""

import sys

import pytest

from mla_dispatch.integrations import sglang as plugin
from mla_dispatch.integrations.common.signatures import Installed


def test_while_off_it_looks_at_nothing(monkeypatch):
    monkeypatch.delenv(plugin.SWITCH, raising=False)
    monkeypatch.setattr(plugin, "find_engine", None)
    assert plugin.register() is None


def test_without_sglang_it_has_nothing_to_say_and_cannot_be_turned_on(monkeypatch):
    monkeypatch.setitem(sys.modules, "sglang", None)
    monkeypatch.setenv(plugin.SWITCH, "1")
    assert plugin.status() is None
    with pytest.raises(SystemExit, match="not installed"):
        plugin.register()


def test_unknown_signatures_stop_the_server_with_the_words_that_doctor_shows(monkeypatch):
    monkeypatch.setattr(plugin, "find_engine", lambda *_: Installed("9.0", ["sglang.op lacks q"]))
    monkeypatch.setenv(plugin.SWITCH, "1")
    with pytest.raises(SystemExit, match=r"SGLang 9\.0 .*lacks q.*Install sglang==1\.0\.1") as raised:
        plugin.register()
    assert str(raised.value) == plugin.status()
