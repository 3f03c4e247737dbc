"""SGLang's own runner, pools and batches, from the kit that it ships for testing backends."""

from unittest import mock

import torch

from mla_dispatch import reference
from tests.integrations.sglang.installed import DEVICE

# isort: split
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.test.kits.attention_unittest.attention_methods import dense_attention

HEADS, INDEX_HEADS, DRAFTS = 8, 32, 3

# kind -> (SGLang's mode, each request's new tokens)
KINDS = {
    "decode": (ForwardMode.DECODE, (1, 1)),
    "verify": (ForwardMode.TARGET_VERIFY, (DRAFTS, DRAFTS)),
    "draft_extend": (ForwardMode.DRAFT_EXTEND_V2, (DRAFTS, DRAFTS)),
    "mixed": (ForwardMode.MIXED, (6, 1)),
    "prefill": (ForwardMode.EXTEND, (2, 5)),
}


def forward_batch(case, runner, seed=0):
    """Requests on shuffled pages. In a verify step SGLang's lengths leave the drafts out."""
    width, size = runner.req_to_token_pool.row_width, runner.page_size
    pages = 1 + torch.randperm(case.batch_size * width // size, generator=torch.Generator().manual_seed(seed))
    slots = (pages[:, None] * size + torch.arange(size)).view(case.batch_size, width).tolist()
    table = runner.req_to_token_pool.req_to_token
    # The kit writes one slot at a time, which takes minutes on a busy GPU.
    with mock.patch.object(runner.req_to_token_pool, "req_to_token", table.cpu()) as on_the_host:
        batch = dense_attention._make_forward_batch(
            case, runner, max_context_len=width, device=DEVICE, loc_fn=lambda request, at: slots[request][at]
        )
    table.copy_(on_the_host)
    if case.forward_mode.is_target_verify():
        batch.seq_lens -= DRAFTS
        batch.seq_lens_cpu -= DRAFTS
    return batch


def seen_slots(case, runner):
    """For each new token, the slots of its request up to itself. This is SGLang's record, and not its block tables."""
    seen = reference.visible_lengths(list(case.seq_lens), list(case.input_lens))
    return [runner.req_to_token_pool.req_to_token[request, :length].long() for request, length in seen]


def normal(*shape):
    return torch.randn(shape).to(DEVICE, torch.bfloat16)


def fill(plan, kv=None, index=None):
    """Random tokens in every slot of one of SGLang's pools."""
    cache, spec = plan.wrap_cache(kv, index), plan.spec
    slots = torch.arange((cache.index if kv is None else cache.kv).shape[:2].numel(), device=DEVICE).int()
    for some in slots.split(plan.max_tokens):
        latent, rope, key = (normal(len(some), n) for n in (spec.kv_lora_rank, spec.rope_dim, spec.index_dim))
        plan.write(cache, *((None, None, key) if kv is None else (latent, rope, None)), some)
    return cache.index if kv is None else cache.kv


def index_query(tokens):
    return normal(tokens, INDEX_HEADS, 128).to(torch.float8_e4m3fn), normal(tokens, INDEX_HEADS, 1).abs().float()


def best_keys(index, key_slots, q, weights, count):
    """The positions, among `key_slots`, of the best keys for one token."""
    keys = reference.read_index(index, torch.arange(len(index), device=DEVICE))[key_slots]
    scores = weights.flatten().double() @ (q.double() @ keys.T).clamp(min=0)
    return scores.topk(min(count, len(scores))).indices


def listed(row):
    return sorted(row[row >= 0].tolist())


def padded(rows):
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1)
