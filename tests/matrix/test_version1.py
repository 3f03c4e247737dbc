"""Version 1 files choose as release 0.1.0 did, and offer nothing that it did not know."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from mla_dispatch.errors import NoKernelError
from mla_dispatch.facts import VERSION_1_FEATURES, VERSION_1_FORMATS
from mla_dispatch.matrix.choose import decide
from mla_dispatch.matrix.loading import load_matrix
from mla_dispatch.matrix.schema import FORMAT_FACTS
from mla_dispatch.matrix.support import every_rule
from tests.matrix import grid
from tests.release.frozen import MATRIX, SPEC, cpu_plan, read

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


@pytest.mark.parametrize(
    ("fields", "dtype", "options", "needed"),
    [
        ({"sinks": True}, "bf16", {}, "sinks"),
        ({"kv_lora_rank": 448}, "fp8", {}, "fp8_v4"),
        ({"index_first": 4}, "bf16", {}, "forced"),
        ({}, "bf16", {"batch_invariant": True}, "batch_invariant"),
    ],
)
def test_what_came_later_is_refused_with_the_way_to_get_it(fields, dtype, options, needed):
    with pytest.raises(NoKernelError, match=f"needs {needed}, which a version 1 matrix does not offer"):
        cpu_plan(dtype, replace(SPEC, **fields), matrix=FILES["small"], **options)
