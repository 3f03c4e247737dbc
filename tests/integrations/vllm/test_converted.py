"""Long prompts with many heads. Stand-ins replace vLLM's three CUDA kernels, so this proves our calls only."""

from unittest import mock

import pytest
import torch

from mla_dispatch import reference
from tests.integrations.vllm import models
from tests.integrations.vllm.checks import check_step, fill_caches

OPTIONS = {"kv_cache_dtype": "fp8", "layers": [0]}


def convert(pool, keys, table, starts, requests):
    assert (starts.tolist(), requests) == ([0], 1)
    keys.copy_(reference.read_kv(pool, (table[0, :, None] * 64 + torch.arange(64)).flatten()))


def sparse_prefill(q, keys, rows, scale, topk_length, out):
    rows = rows[:, 0].where(torch.arange(rows.shape[2]) < topk_length[:, None], -1)
    out.copy_(reference.attend(keys, q, rows, scale)[0])


@pytest.fixture
def flashmla(monkeypatch):
    from mla_dispatch.integrations.vllm import converted

    kernel = mock.Mock(wraps=sparse_prefill)
    monkeypatch.setattr(converted, "HEADS", models.V32["num_attention_heads"])
    monkeypatch.setattr(converted, "LEAST_TOKENS", 8)
    monkeypatch.setattr(converted.ops, "cp_gather_and_upconvert_fp8_kv_cache", convert)
    monkeypatch.setattr(converted.ops, "concat_mla_q", lambda *parts: torch.cat(parts[:2], 2, out=parts[2]))
    monkeypatch.setattr(converted.flashmla, "flash_mla_sparse_fwd", kernel)
    monkeypatch.setattr(converted.flashmla, "is_flashmla_sparse_supported", lambda: (True, None))
    return kernel


@pytest.mark.parametrize(
    ("seq_lens", "query_lens", "converted"),
    [([9], [9], 9), ([100, 120, 5], [1, 6, 5], 11), ([100, 70], [1, 4], 0), ([300], [8], 0)],
    ids=["a prompt", "after a decode", "too few tokens", "too many keys"],
)
def test_prompts_attend_to_converted_keys_and_decodes_to_the_cache(build, flashmla, seq_lens, query_lens, converted):
    check_step(fill_caches(build(**OPTIONS).allocate_caches()), seq_lens, query_lens)
    assert sum(len(call.args[0]) for call in flashmla.call_args_list) == converted


@pytest.mark.parametrize(
    "setting", [("MLA_DISPATCH_DISABLE", "flashmla"), ("MLA_DISPATCH_ROUTE_AS", "sm120"), ("VLLM_BATCH_INVARIANT", "1")]
)
def test_flashmla_stays_out_when_told_to(build, flashmla, monkeypatch, setting):
    monkeypatch.setenv(*setting)
    assert not build(**OPTIONS).attention[0].impl.converts_prompts
