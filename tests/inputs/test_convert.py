import pytest
import torch

import mla_dispatch as md
from mla_dispatch.inputs import convert
from tests.conformance import data
from tests.conformance.rules import DEVICE, Shape
from tests.conformance.verdicts import expected_kv_rows


def expected_bytes(values):
    rows = values.flatten(0, -2)
    shape = Shape(rope=rows.shape[1] - 512)
    return expected_kv_rows(shape, rows[:, :512], rows[:, 512:].bfloat16()).view(*values.shape[:-1], -1)


@pytest.mark.parametrize("size", [(5, 16, 576), (5, 16, 1, 576), (70, 512)])
def test_bf16_in_several_pieces(size, monkeypatch):
    monkeypatch.setattr(convert, "CONVERT_ROWS", 32)
    source = data.randn(*size)
    source[0] = 0
    assert md.to_fp8_ds_mla(source).equal(expected_bytes(source))


@pytest.mark.parametrize("dtype", [data.E4M3, torch.uint8])
@pytest.mark.parametrize("scale", [0.75, torch.tensor([0.03])])
def test_per_tensor_fp8_into_strided_pages(dtype, scale):
    source = (data.randn(3, 16, 576) * 50).to(data.E4M3)
    pool = torch.zeros(6, 16, 656, dtype=torch.uint8, device=DEVICE)
    assert md.to_fp8_ds_mla(source.view(dtype), scale, out=pool[::2]).data_ptr() == pool.data_ptr()
    assert pool[::2].equal(expected_bytes(source.float() * float(scale)))
    assert not pool[1::2].any()


def test_nan_in_unused_rows_spoils_no_other():
    source = data.randn(2, 16, 576)
    source[0] = torch.nan
    assert md.to_fp8_ds_mla(source)[1].equal(expected_bytes(source[1]))


@pytest.mark.parametrize(
    ("size", "dtype", "options", "message"),
    [
        ((2, 576), torch.float8_e5m2, {"scale": 1.0}, "got torch.float8_e5m2"),
        ((2, 656), torch.uint8, {}, "rows of 576 or 512"),
        ((2, 576), data.E4M3, {}, "needs its scale"),
        ((2, 576), data.E4M3, {"scale": 0.0}, "one positive number"),
        ((2, 576), data.E4M3, {"scale": "auto"}, "one positive number"),
        ((2, 576), data.E4M3, {"scale": torch.ones(2)}, "one positive number"),
        ((2, 576), torch.bfloat16, {"kv_lora_rank": 500}, "multiple of 128"),
        ((2, 576), torch.bfloat16, {"out": torch.zeros(2, 656)}, "out must be .* uint8"),
        ((2, 576), torch.bfloat16, {"out": torch.zeros(656, dtype=torch.uint8).expand(2, -1)}, "share memory"),
        ((2, 576), torch.bfloat16, {"kv_lora_rank": "512"}, "multiple of 128"),
        ((2, 576), torch.bfloat16, {"out": []}, "out must be a tensor"),
    ],
)
def test_bad_arguments_are_named(size, dtype, options, message):
    with pytest.raises(md.MLADispatchError, match=message):
        md.to_fp8_ds_mla(torch.empty(size, dtype=dtype), **options)
