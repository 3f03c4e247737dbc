"""The CI job must be able to fail."""

from pathlib import Path

from mla_dispatch.kernels.variant import Variant
from mla_dispatch.matrix.loading import parse_matrix
from tools.check_architecture import compile_variant, uncompiled_rules

TEXT = (Path(__file__).parent.parent / "matrix" / "small_matrix.yaml").read_bytes()
VARIANTS = [Variant("triton.scores", "only", lambda: 101376), Variant("triton.attend", "only", lambda: 1 // 0)]


def test_a_variant_must_compile_and_fit_in_shared_memory():
    assert compile_variant(VARIANTS[0], 101376)[0]
    assert not compile_variant(VARIANTS[0], 101375)[0]
    assert not compile_variant(VARIANTS[1], 101376)[0]


def test_every_kernel_of_ours_that_a_gpu_can_select_must_be_in_a_catalog():
    matrix = parse_matrix(TEXT, "m.yaml")
    assert list(uncompiled_rules(matrix, 120, VARIANTS)) == []
    assert list(uncompiled_rules(matrix, 90, VARIANTS)) == [
        "rule wide is marked ran on SM90, and no catalog compiles cuda.attend_wide"
    ]


def test_a_compiled_claim_that_no_catalog_backs_fails():
    matrix = parse_matrix(TEXT.replace(b"kernel: torch.top_k", b"kernel: torch.top_k, checked: {120: compiled}"), "m")
    assert list(uncompiled_rules(matrix, 120, VARIANTS)) == [
        "rule slow-top-k is marked compiled on SM120, and no catalog compiles torch.top_k"
    ]
