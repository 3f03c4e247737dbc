"""The switch and the signature check. These need no vLLM: they read a made-up source tree, which cannot be imported."""

import sys
from importlib import machinery

import pytest

import mla_dispatch as md
from mla_dispatch.integrations import vllm as plugin
from mla_dispatch.integrations.common import signatures

KNOWN = {"layers.op": {"Op.forward": "q k", "Op": "name"}}


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(source, version="0.35.0"):
        (tmp_path / "layers").mkdir()
        if source is not None:
            (tmp_path / "layers" / "op.py").write_text(source)
        spec = machinery.ModuleSpec("vllm", None, origin=str(tmp_path / "__init__.py"))
        monkeypatch.setattr(signatures.util, "find_spec", lambda name: spec)
        monkeypatch.setattr(signatures.metadata, "version", lambda name: version)

    monkeypatch.setattr(plugin, "KNOWN", KNOWN)
    monkeypatch.delenv("MLA_DISPATCH_VLLM", raising=False)
    return install


def source(parameters="q, k", member="name"):
    return f"class Op:\n    {member} = 1\n    def forward(self, {parameters}): ...\n"


def test_without_vllm_there_is_nothing_to_say(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    assert plugin.status() is None


@pytest.mark.parametrize(
    ("version", "words"),
    [
        ("0.35.0+cu130", "fits vLLM 0.35.0+cu130. Serve with: MLA_DISPATCH_VLLM=1 vllm serve"),
        ("0.36.0", "tested with 0.35.0 only"),
    ],
)
def test_known_signatures_are_accepted(install, version, words):
    install(source(), version)
    assert words in plugin.status()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (source("q, k, scale=None"), "vllm.layers.op.Op.forward has a new parameter scale"),
        (source("q"), "Op.forward lacks k"),
        (source("k, q"), "another order"),
        (source(member="title"), "Op lacks name"),
        ("", "Op.forward is missing"),
        ("class (", "missing or unreadable"),
        (None, "missing or unreadable"),
    ],
)
def test_unknown_signatures_stop_start_up_with_the_words_that_doctor_shows(install, monkeypatch, text, words):
    install(text, "0.99.0")
    plugin.register()  # while off, it minds no vLLM
    monkeypatch.setenv("MLA_DISPATCH_VLLM", "1")
    with pytest.raises(md.MLADispatchError, match=r"vLLM 0\.99\.0 .*Install vllm==0\.35\.0") as raised:
        plugin.register()
    assert words in str(raised.value)
    assert str(raised.value) == plugin.status()
