import runpy

import torch

from tests.launching import ROOT, torchrun

EXAMPLE = ROOT / "examples" / "head_sharded_layer.py"


def test_two_gloo_ranks_match_one_process(tmp_path):
    torchrun(EXAMPLE, "--save", tmp_path / "output.pt", CUDA_VISIBLE_DEVICES="")
    expected = runpy.run_path(str(EXAMPLE))["layer"](torch.device("cpu"))
    found = torch.load(tmp_path / "output.pt")
    # Only the order of fp32 sums differs, which can move a bf16 rounding here and there.
    assert (found - expected).norm() < 1e-3 * expected.norm()
