"""The examples in the docs run as they are printed."""

import re

import pytest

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
