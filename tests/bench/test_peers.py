"""Stand-ins with the vendors' signatures. They show that a peer gets the cell's inputs, and no more."""

from types import SimpleNamespace

import pytest
import torch

import mla_dispatch as md
from mla_dispatch import reference
from mla_dispatch.bench.peers import Peers
from mla_dispatch.bench.peers.libraries import Libraries
from mla_dispatch.bench.pools import Pools
from mla_dispatch.bench.results import Cell
from mla_dispatch.bench.runner import V4, Settings
from mla_dispatch.bench.workloads import WORKLOADS
from mla_dispatch.problem import Problem
from tests.bench.samples import report

TOPK = 64


def padded(rows, width, filler):
    return torch.stack([torch.nn.functional.pad(row, (0, width - len(row)), value=filler) for row in rows])


def paged_logits(q, index, weights, lengths, table, schedule, width, clean):
    tokens = zip(
        table.repeat_interleave(q.shape[1], 0), lengths.flatten().tolist(), q.flatten(0, 1), weights, strict=True
    )
    return padded([reference.score_row(index[:, :, 0], *token).float() for token in tokens], width, torch.inf)


def ragged_logits(q, gathered, weights, starts, ends, clean):
    keys = gathered[0].float() * gathered[1][:, None]
    return torch.einsum("th,thn->tn", weights, (q.float() @ keys.T).relu())


def positions(scores, lengths):
    rows = [row[:length].topk(min(TOPK, length)).indices for row, length in zip(scores, lengths.tolist(), strict=True)]
    return padded(rows, TOPK, -1)


def slots(scores, lengths, table, page_size):
    picks = positions(scores, lengths)
    found = torch.stack([reference.slots_of(pages, row, page_size) for pages, row in zip(table, picks, strict=True)])
    return found.masked_fill(picks < 0, -1).int()


def decode(
    q, kv, table, lengths, value_dim, schedule, *, softmax_scale, is_fp8_kvcache, indices, attn_sink=None, **extra
):
    assert q.shape[2] % 64 == 0
    second = (extra["extra_k_cache"][:, :, 0], extra["extra_indices_in_kvcache"][:, 0]) if extra else None
    given = kv[:, :, 0], q[:, 0], indices[:, 0], softmax_scale, q.shape[-1] - 64
    return reference.attend(*given, value_dim=value_dim, sink=attn_sink, window=second)[0][:, None], None


def paged_attention(*, q, k, v, q_v, block_table, cu_seqlens_q, seqused_k, softmax_scale, **_):
    assert cu_seqlens_q.tolist() == list(range(len(q) + 1))
    assert torch.equal(block_table >= 0, torch.arange(TOPK) < seqused_k[:, None])
    return reference.attend(torch.cat([v, k], -1)[:, 0], torch.cat([q_v, q], -1), block_table, softmax_scale)[0]


VENDOR = SimpleNamespace(
    get_num_sms=lambda: 1,
    get_paged_mqa_logits_metadata=lambda lengths, page_size, sms: None,
    fp8_paged_mqa_logits=paged_logits,
    fp8_mqa_logits=ragged_logits,
    plan_topk_v2=lambda lengths: None,
    topk_transform_paged_v2=lambda scores, lengths, table, out, size, plan: out.copy_(
        slots(scores, lengths, table, size)
    ),
    topk_transform_ragged_v2=lambda scores, lengths, *, out_offsets, out_indices: out_indices.copy_(
        positions(scores, lengths)
    ),
    topk_page_transform=lambda scores, topk, *, page_table, page_size, end: slots(scores, end, page_table, page_size),
    get_mla_metadata=lambda: (None, None),
    flash_mla_with_kvcache=decode,
    flash_attn_varlen_func=paged_attention,
    flash_mla_sparse_fwd=lambda q, rows, indices, scale: reference.attend(rows, q, indices[:, 0], scale),
    sparse_mla_prefill=lambda q, rows, indices, scale, *, topk_length: reference.attend(rows, q, indices[:, 0], scale)[
        0
    ],
)


@pytest.fixture(autouse=True)
def _installed(monkeypatch):
    monkeypatch.setattr(Libraries, "has", lambda self, backend, submodule="": backend != "flashinfer")
    monkeypatch.setattr(Libraries, "load", lambda self, backend, submodule="": VENDOR)


def peers_of(suite, shape, skip=()):
    geometry, cache_format = (V4, "fp8_v4") if suite.startswith("v4") else ({}, shape.get("cache", "fp8_ds_mla"))
    cell, problem = Cell(suite=suite, shape=shape), Problem(md.ModelSpec(4, 4, TOPK, 0.1, **geometry), cache_format)
    work = WORKLOADS[cell.op](cell, problem, Pools(torch.device("cpu"), small=True))
    return work, list(Peers(report().environment, (), Settings(skip=skip).skips).of(work))


BATCH = {"requests": 3, "context": 300, "width": 512}
PROMPT = {"tokens": 70, "context": 100, "width": 512}


@pytest.mark.parametrize(
    ("suite", "shape", "names"),
    [
        ("scores", {**BATCH, "next_n": 3}, ["deepgemm", "deepgemm-flat"]),
        ("top_k", {**BATCH, "lengths": "mixed"}, ["sglang", "deepselect"]),
        ("select", {**BATCH, "next_n": 3}, ["vendors:sglang", "vendors:deepselect"]),
        ("step", {**BATCH, "lengths": "mixed"}, ["vendors:sglang+flashmla", "vendors:deepselect+flashmla"]),
        ("v4_step", BATCH, ["vendors:sglang+flashmla", "vendors:deepselect+flashmla"]),
        ("drafts", {"requests": 2, "next_n": 4, "shared": 80}, ["flashmla"]),
        ("prefill", {"op": "select", **PROMPT}, ["vendors:sglang", "vendors:deepselect"]),
        ("prefill", {"op": "attend", **PROMPT}, ["flashmla", "flashmla-bf16", "sglang-triton"]),
        ("prefill", {"op": "attend", "cache": "bf16", **PROMPT}, ["flashmla", "sglang-triton", "vllm-fa3"]),
        ("attend", {"cache": "bf16", "tokens": 2}, ["flashmla", "vllm-fa3"]),
    ],
)
def test_each_peer_is_given_the_cells_work(suite, shape, names):
    work, peers = peers_of(suite, shape)
    assert [peer.name for peer in peers] == [f"bare-{name}" for name in names]
    last = work.sets - 1
    for peer in peers:
        assert work.error(peer.unpad(peer.prepare()(last)), last) <= work.tolerance, peer.name


def test_a_skipped_kernel_is_in_no_stack():
    assert [peer.name for peer in peers_of("step", BATCH, ["bare-deep[s]*"])[1]] == ["bare-vendors:sglang+flashmla"]
    assert Settings(skip=["bare-vendors"]).skips("bare-vendors:sglang+flashmla")
