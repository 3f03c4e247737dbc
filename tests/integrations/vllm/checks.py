"""Runs a step through vLLM's layers, and holds each one's output against float64 attention over the caches' bytes."""

from unittest import mock

import torch
from torch.nn.functional import layer_norm, rms_norm

from mla_dispatch import reference
from tests.integrations.vllm.engine import get_dcp_group, get_tp_group


def fill_caches(engine):
    """Random history in every page. It differs between ranks only where they split the context."""
    generator = torch.Generator().manual_seed(get_dcp_group().rank_in_group)
    for attention in engine.attention:
        plan, kv = attention.impl.plan, attention.kv_cache
        for slots in torch.arange(kv.shape[:2].numel()).split(plan.max_tokens):
            rows = torch.randn(len(slots), 704, generator=generator).bfloat16()
            latent, rope, key = rows.split([512, 64, 128], 1)
            plan.write(plan.wrap_cache(kv, None), latent, rope, None, slots)
            if attention.indexer is not None:
                plan.write(plan.wrap_cache(None, attention.indexer.k_cache.kv_cache), None, None, key, slots)
    return engine


def check_step(engine, seq_lens, query_lens, padded_tokens=0, *, hidden=None, picks=None, **options):
    """Gives the last layer's output, and each token's positions. A layer with no indexer reuses `picks`."""
    rows = reference.visible_lengths(seq_lens, query_lens)
    with engine.step(seq_lens, query_lens, padded_tokens, **options) as positions:
        hidden = torch.randn(len(positions), engine.model.hidden_size).bfloat16() if hidden is None else hidden
        for number, attention in enumerate(engine.attention):
            with mock.patch.object(attention.impl, "select", wraps=attention.impl.select) as select:
                output = engine.forward(number, positions, hidden)[: len(rows)]
            kv = _on_all_ranks(attention.kv_cache)
            _check_writes(engine, number, rows, hidden[: len(rows)], kv)
            if attention.indexer is not None:
                _, q, _, weights, *_ = select.call_args.args
                keys = _index_keys(attention)
                picks = [
                    best(score(keys[_slots(engine, attention, request, torch.arange(seen))], q[t], weights[t]), 32)
                    for t, (request, seen) in enumerate(rows)
                ]
            assert (engine.selected[len(rows) : len(positions)] == -1).all()
            slots = [_slots(engine, attention, request, each) for (request, _), each in zip(rows, picks, strict=True)]
            expected = layer_output(engine, number, positions[: len(rows)], hidden[: len(rows)], kv, slots)
            assert_each_close(output, expected)
    return output, picks


def score(keys, q, weights):
    return weights.double() @ (reference.round_index_query(q) @ keys.T).clamp(min=0)


def best(scores, count):
    return scores.topk(min(count, len(scores))).indices


def as_lists(slots):
    return torch.nn.utils.rnn.pad_sequence(slots, batch_first=True, padding_value=-1)


def assert_each_close(output, expected):
    """Token by token, so that one wrong pick shows. The layers round to bf16 six times on the way."""
    errors = [reference.relative_error(*pair) for pair in zip(output, expected, strict=True)]
    assert max(errors) < 2e-2, errors


def layer_output(engine, number, positions, hidden, kv, slots):
    layer, attention, model = engine.layers[number], engine.attention[number], engine.model
    low_rank = hidden.double() @ layer.fused_qkv_a_proj.weight[: model.q_lora_rank].double().T
    q = rms_norm(low_rank, [model.q_lora_rank]) @ layer.q_b_proj.weight.double().T
    plain, rope = q.unflatten(1, (attention.num_heads, -1)).split([model.qk_nope_head_dim, model.qk_rope_head_dim], 2)
    to_keys, to_values = layer.kv_b_proj.weight.double().unflatten(0, (attention.num_heads, -1)).chunk(2, 1)
    q = torch.cat([torch.einsum("thn,hnl->thl", plain, to_keys), _rotated(rope, positions)], 2)
    sink, scale = getattr(layer, "learnable_sink_param", None), (plain.shape[2] + rope.shape[2]) ** -0.5
    latent, _ = reference.attend(kv, q, as_lists(slots), scale, sink=sink)
    output = torch.einsum("thl,hvl->thv", latent, to_values).flatten(1) @ layer.o_proj.weight.double().T
    return get_tp_group().all_reduce(output) if layer.o_proj.reduce_results else output


def _rotated(values, positions):
    if not (width := values.shape[2]):
        return values
    angles = positions[:, None, None] * 10000 ** -(torch.arange(0, width, 2).double() / width)
    pairs = torch.complex(values[..., ::2], values[..., 1::2]) * torch.polar(torch.ones_like(angles), angles)
    return torch.view_as_real(pairs).flatten(2)


def _on_all_ranks(cache):
    """Under a split context, the ranks' pages one after another."""
    return get_dcp_group().all_gather(cache.contiguous(), dim=0)


def _slots(engine, attention, request, positions):
    slots, holders = engine.locate(attention.layer_name, request, positions)
    return slots + holders * attention.kv_cache.shape[:2].numel()


def _index_keys(attention):
    index = _on_all_ranks(attention.indexer.k_cache.kv_cache)
    return reference.read_index(index, torch.arange(len(index)))


def _check_writes(engine, number, rows, hidden, kv):
    """Whoever wrote the new tokens, vLLM or we, they read back in our layouts. The rotated parts are left out."""
    layer, attention = engine.layers[number], engine.attention[number]
    slots = torch.stack([_slots(engine, attention, request, torch.tensor(seen - 1)) for request, seen in rows])
    latent = layer.fused_qkv_a_proj(hidden)[0][:, engine.model.q_lora_rank :][:, :512].double()
    assert close_in_e4m3(reference.read_kv(kv, slots)[:, :512], rms_norm(latent, [512]))
    if kv.dtype == torch.uint8:
        assert (torch.frexp(kv.flatten(0, 1)[slots, 512:528].view(torch.float32)).mantissa == 0.5).all()
    if attention.indexer is not None:
        key = layer_norm(attention.indexer.wk_weights_proj(hidden)[0][:, :128].double(), [128])
        plain = slice(64) if engine.model.model_type == "hy_v4" else slice(64, None)
        assert close_in_e4m3(_index_keys(attention)[slots, plain], key[:, plain])


def close_in_e4m3(stored, exact):
    """By each row's median: Triton's interpreter loses the carry when it rounds up to a power of two."""
    return ((stored - exact) / exact).abs().median(1).values.max() < 2**-4
