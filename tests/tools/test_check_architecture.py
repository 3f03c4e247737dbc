"""The CI job must be able to fail."""

from dataclasses import replace
from pathlib import Path

import pytest

from mla_dispatch.kernels.cuda.portable import merge, scores_mma
from mla_dispatch.matrix.loading import parse_matrix
from tools.check_architecture import ELDERS, brief_programs, card, check_program, programs, uncompiled_rules

TEXT = (Path(__file__).parent.parent / "matrix" / "small_version1.yaml").read_bytes()
KERNELS = {"triton.scores", "triton.attend"}


def test_a_variant_must_fit_in_shared_memory():
    assert check_program("cuda.merge", replace(merge.SMALL, shared_bytes=101376), card(120))[0]
    assert not check_program("cuda.merge", replace(merge.SMALL, shared_bytes=101377), card(120))[0]


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("out:pointer lse:pointer", "lse:pointer out:pointer", "the host puts out somewhere else"),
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
    program = scores_mma.variants(card(120))[1].program
    defines = dict(program.defines) | {"WARPGROUPS": 4, "STAGES": 2}  # which leaves a thread 128 registers
    crowded = replace(program, defines=tuple(defines.items()), shared_bytes=101376)
    passed, report = check_program("cuda.scores_mma", crowded, card(120))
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


@pytest.mark.parametrize("sm", ELDERS)
def test_a_brief_job_and_its_elder_compile_everything(sm):
    brief = brief_programs(sm)
    assert len(brief) < len(programs(sm))
    assert dict(brief).keys() == dict(programs(sm)).keys()
    assert {*brief, *brief_programs(ELDERS[sm])} >= {*programs(sm)}
    assert card(ELDERS[sm]).shared_memory <= card(sm).shared_memory
