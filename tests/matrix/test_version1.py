"""Version 1 files choose as release 0.1.0 did, and offer nothing that it did not know."""

import json
from pathlib import Path

import pytest

from mla_dispatch.facts import VERSION_1_FEATURES, VERSION_1_FORMATS
from mla_dispatch.matrix.choose import decide
from mla_dispatch.matrix.loading import load_matrix
from mla_dispatch.matrix.schema import FORMAT_FACTS
from mla_dispatch.matrix.support import every_rule
from tests.matrix import grid
from tests.release.frozen import MATRIX, read

HERE = Path(__file__).parent
RELEASED = json.loads((HERE / "release_routes.json").read_text())
FILES = {"shipped": MATRIX, "small": HERE / "small_version1.yaml"}


@pytest.mark.parametrize("name", FILES)
def test_every_route_is_the_releases(name):
    matrix = load_matrix(FILES[name])
    assert {str(sm): grid.digest(decide, matrix, sm) for sm in grid.SMS} == RELEASED[name]


def test_reports_still_know_the_file_by_its_digest():
    assert load_matrix(MATRIX).digest == read("report.json")["matrix_digest"]


@pytest.mark.parametrize("name", FILES)
def test_a_rule_without_conditions_takes_only_what_version_1_knew(name):
    for op, rule in every_rule(load_matrix(FILES[name])):
        assert {*rule.features} <= {*VERSION_1_FEATURES}
        assert all({*rule.when[fact].one_of} <= {*VERSION_1_FORMATS} for fact in FORMAT_FACTS.get(op, ()))
