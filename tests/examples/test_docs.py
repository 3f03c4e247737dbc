"""The examples in the docs run as they are printed."""

import re

import pytest

from mla_dispatch.model_config import PRESETS
from tests.launching import ROOT


@pytest.mark.parametrize("page", ["model-code.md", "transformers.md"])
def test_examples_run(page):
    path = ROOT / "docs" / page
    text, namespace = path.read_text(), {}
    blocks = list(re.finditer(r"^```python\n(.*?)^```$", text, re.DOTALL | re.MULTILINE))
    assert blocks
    for block in blocks:
        blank_lines = "\n" * text.count("\n", 0, block.start(1))  # so that a traceback names the page's line
        exec(compile(blank_lines + block[1], str(path), "exec"), namespace)


def test_every_preset_is_in_the_table_of_models():
    text = (ROOT / "docs" / "models.md").read_text()
    assert [name for name in PRESETS if f"`{name}`" not in text] == []


def test_the_example_layer_has_all_of_the_indexers_steps():
    text = (ROOT / "docs" / "model-code.md").read_text()
    assert text.count("@ hadamard") == 2
    assert "query comes from the query latent" in text
    assert "key has a norm of its own" in text
