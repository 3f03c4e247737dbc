"""The CI job must be able to fail."""

from dataclasses import replace
from pathlib import Path

import pytest

from mla_dispatch.kernels.cuda.portable import merge, top_k
from mla_dispatch.kernels.variant import example
from mla_dispatch.matrix.loading import parse_matrix
from tools.check_architecture import card, check_program, uncompiled_rules

TEXT = (Path(__file__).parent.parent / "matrix" / "small_version1.yaml").read_bytes()
KERNELS = {"triton.scores", "triton.attend"}


def test_a_variant_must_fit_in_shared_memory():
    assert check_program("cuda.merge", replace(merge.SMALL, shared_bytes=101376), card(120))[0]
    assert not check_program("cuda.merge", replace(merge.SMALL, shared_bytes=101377), card(120))[0]


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("rows:i32 splits:i32", "splits:i32 rows:i32", "the host puts rows somewhere else"),
        ("rows:i32", "rows:f32", "the host gives rows another type"),
        (" lanes:i32", "", "HOST_KERNEL"),
    ],
)
def test_the_hosts_arguments_must_be_the_kernels(right, wrong, message):
    program = replace(merge.SMALL, arguments=merge.ARGUMENTS.replace(right, wrong))
    passed, report = check_program("cuda.merge", program, card(90))
    assert not passed
    assert message in report


def test_spilled_registers_fail():
    program = top_k.program(example(topk=64))
    crowded = replace(program, defines=tuple((dict(program.defines) | {"BLOCKS_PER_SM": 4}).items()))
    passed, report = check_program("cuda.top_k", crowded, card(90))
    assert not passed
    assert "spills" in report


def test_every_kernel_of_ours_that_a_gpu_can_select_must_be_in_a_catalog():
    matrix = parse_matrix(TEXT, "m.yaml")
    assert list(uncompiled_rules(matrix, 120, KERNELS)) == []
    assert list(uncompiled_rules(matrix, 90, KERNELS)) == [
        "rule wide is marked ran on SM90, and no catalog compiles cuda.attend_wide"
    ]


def test_a_compiled_claim_that_no_catalog_backs_fails():
    matrix = parse_matrix(TEXT.replace(b"kernel: torch.top_k", b"kernel: torch.top_k, checked: {120: compiled}"), "m")
    assert list(uncompiled_rules(matrix, 120, KERNELS)) == [
        "rule slow-top-k is marked compiled on SM120, and no catalog compiles torch.top_k"
    ]
