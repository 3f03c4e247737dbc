"""Discovery, and what stops a server."""

from types import SimpleNamespace

import pytest
import torch

import mla_dispatch as md
from mla_dispatch.integrations import sglang as plugin
from tests.integrations.sglang import installed  # noqa: F401

# isort: split
from sglang.srt import plugins
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.runtime_context import get_context, get_parallel
from sglang.srt.server_args import ServerArgs

from mla_dispatch.integrations.sglang import hooks, options


def test_sglang_finds_the_plugin_and_applies_every_hook():
    assert "fits SGLang 1.0.1" in plugin.status()
    assert {target for targets in hooks.HOOKS.values() for target in targets} <= plugins.HookRegistry._patched


def test_a_failure_gets_past_sglangs_loader(monkeypatch):
    monkeypatch.setattr(plugins, "_plugins_loaded", False)
    monkeypatch.setattr(hooks, "install", lambda: 1 / 0)
    with pytest.raises(SystemExit, match=r"ZeroDivisionError.*unset MLA_DISPATCH_SGLANG"):
        plugins.load_plugins()


def test_the_switch_is_all_that_a_user_gives():
    given = ServerArgs(model_path="dummy", dsa_decode_backend="fa3")
    given.resolve_once()
    assert (given.dsa_prefill_backend, given.dsa_decode_backend) == ("flashmla_kv", "fa3")


def loading(step, architecture="GlmMoeDsaForCausalLM", dtype=torch.bfloat16, model_type="", **given):
    config = SimpleNamespace(architectures=[architecture], model_type=model_type)
    model = SimpleNamespace(hf_config=config, hf_text_config=config, dtype=dtype)
    usual = {"attention_backend": "dsa", "dsa_prefill_backend": "flashmla_kv", "dsa_decode_backend": "flashmla_kv"}
    ranks = {"attn_dcp_size": given.pop("dcp", 1), "attn_cp_size": 1}
    with get_context().override_server_args(**usual | given), get_parallel().override(**ranks):
        return step(SimpleNamespace(model_config=model, is_draft_worker=False))


@pytest.mark.parametrize("given", [{}, {"architecture": "DeepseekV4ForCausalLM", "attention_backend": "dsv4"}])
def test_a_known_model_is_let_through(given):
    assert loading(options.refuse_unsupported, **given) is None


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"architecture": "LlamaForCausalLM"}, "LlamaForCausalLM"),
        ({"architecture": "DeepseekV3ForCausalLM"}, "DeepseekV3ForCausalLM"),
        ({"architecture": "DeepseekV4ForCausalLM", "model_type": "deepseek_v41"}, "V4.1"),
        ({"dtype": torch.float16}, "--dtype"),
        ({"attention_backend": "triton"}, "--attention-backend triton"),
        ({"dsa_decode_backend": "trtllm"}, "--dsa-decode-backend trtllm"),
        ({"enable_hisparse": True}, "--enable-hisparse"),
        ({"enable_two_batch_overlap": True}, "--enable-two-batch-overlap"),
        ({"enable_deepseek_v4_fp4_indexer": True}, "fp4-indexer"),
        ({"dcp": 2}, "context parallelism"),
    ],
)
def test_what_it_cannot_serve_is_named_before_the_weights_load(given, words):
    with pytest.raises(md.MLADispatchError, match=words):
        loading(ModelRunner.load_model, **given)
