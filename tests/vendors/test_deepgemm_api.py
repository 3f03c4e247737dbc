"""DeepGEMM's 2025 releases have no wheel to test against. They took one length for each request."""

import sys
from unittest import mock

import torch

from mla_dispatch.backends.deepgemm_api import DeepGemm
from mla_dispatch.backends.paged_scores import Paging
from mla_dispatch.ops.binding import Binding
from mla_dispatch.probing.cards import suppose
from mla_dispatch.probing.environment import Environment, Library
from mla_dispatch.problem import Problem
from tests.vendors.cases import spec_of


def test_an_early_release_is_given_one_length_for_each_request(monkeypatch):
    module = mock.Mock()
    monkeypatch.setitem(sys.modules, "deep_gemm", module)
    offers = {"symbols": {"fp8_paged_mqa_logits": ()}, "features": ("one_length_per_request",)}
    library = Library(backend="deepgemm", module="deep_gemm", status="ok", **offers)
    api = DeepGemm(Binding(Problem(spec_of(), "bf16"), None, suppose(Environment(), 90).gpu, library, None, False))
    lengths = torch.tensor([[4, 5], [8, 9]])
    query, index, table = (torch.zeros(4, 64, 128), None), torch.zeros(1, 64, 132), torch.zeros(2, 1)
    api.paged(query, index, None, Paging(lengths, table, api.schedule(lengths, None), None))
    assert module.get_paged_mqa_logits_metadata.call_args.args[0].tolist() == [5, 9]
    assert module.fp8_paged_mqa_logits.call_args.args[3].tolist() == [5, 9]
