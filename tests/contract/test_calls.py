"""Our adapters' calls, through each release's own Python. Only the compiled kernels are stand-ins."""

import pytest

from tests.contract.releases import check

FLASHINFER = ["0.6.13", "0.6.14", "0.6.18.post1", "0.7.8"]
TRTLLM, SCORES = "flashinfer_trtllm.py", "flashinfer_scores.py"
OLD_PACKED = "flashinfer_packed.py::TestEveryRelease", "flashinfer_packed.py::TestBefore07"
NEW_PACKED = "flashinfer_packed.py::TestEveryRelease", "flashinfer_packed.py::TestFrom07"
FP8, FP4 = "deepgemm.py::TestFp8", "deepgemm.py::TestFp4"


def on(sm, release, *selection):
    return pytest.param(release, sm, selection, marks=pytest.mark.sm(sm), id=f"sm{sm}-{release}")


@pytest.mark.parametrize(
    ("release", "sm", "selection"),
    [
        *(on(100, f"flashinfer-python-{version}", f"{TRTLLM}::TestEveryRelease") for version in FLASHINFER[:2]),
        on(100, "flashinfer-python-0.6.18.post1", TRTLLM),
        *(on(sm, "flashinfer-python-0.7.8", TRTLLM, SCORES) for sm in (100, 103)),
        *(on(120, f"flashinfer-python-{version}", *OLD_PACKED) for version in FLASHINFER[1:3]),
        on(120, "flashinfer-python-0.7.8", *NEW_PACKED, SCORES),
        on(121, "flashinfer-python-0.7.8", *NEW_PACKED),
        *(on(sm, "sgl-flash-mla-1.0.0", "flashmla.py") for sm in (90, 100, 103)),
        on(90, "sgl-deep-gemm-0.1.3", FP8),
        on(90, "sgl-deep-gemm-0.2.5", FP8),
        on(100, "sgl-deep-gemm-0.1.3", FP8, FP4),
        on(103, "sgl-deep-gemm-0.1.5.post3", FP8, FP4),
        on(120, "sgl-deep-gemm-0.1.5.post3", FP8, FP4),
        on(121, "sgl-deep-gemm-0.2.5", FP8, FP4),
        on(90, "vllm-0.35.0", FP8, "flashmla.py"),
        on(100, "vllm-0.35.0", FP4, "flashmla.py"),
        on(120, "vllm-0.35.0", FP8, FP4),
    ],
)
def test_the_call_is_accepted_and_matches_the_reference(release, sm, selection):
    check(release, sm, selection)
