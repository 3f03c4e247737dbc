"""Compares an op's result with the float64 reference, row by row."""

import torch

from mla_dispatch import reference
from tests.conformance.data import E4M3, as_bytes

ATTEND_ERROR = 5e-3  # rounding the output to bf16 alone gives 1.7e-3
LSE_ERROR = 2e-2  # absolute; the wrong base would be off by 0.44 of the value
SCORE_ERROR = 1e-3  # of the row's norm; FP8 tensor cores keep about 13 bits of a sum


def sample(count, most=24):
    """The first and last rows, and an even spread between."""
    return sorted({round(i * (count - 1) / (most - 1)) for i in range(most)}) if count else []


def assert_attend(shape, cache, q, slots, out, lse=None, *, sink=None, window=None):
    assert (out.shape, out.dtype) == ((len(q), shape.heads, 512), torch.bfloat16)
    assert out.isfinite().all(), f"rows {(~out.isfinite()).flatten(1).any(1).nonzero().flatten().tolist()} not finite"
    rows = sample(len(q))
    extras = {"value_dim": 512, "sink": sink, "window": window and (window[0].kv, window[1][rows])}
    scale = shape.spec.softmax_scale
    expected, expected_lse = reference.attend(cache.kv, q[rows], slots[rows], scale, shape.latent, **extras)
    errors = (out[rows] - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1).clamp(min=1e-300)
    wrong = {row: error for row, error in zip(rows, errors.tolist(), strict=True) if not error < ATTEND_ERROR}
    assert not wrong, f"relative error by row: {wrong}"
    if lse is not None:
        assert (lse.shape, lse.dtype) == ((len(q), shape.heads), torch.float32)
        torch.testing.assert_close(lse[rows].double(), expected_lse, rtol=0, atol=LSE_ERROR)


def assert_scores(shape, cache, scene, q, weights, scores):
    assert (scores.shape, scores.dtype) == ((len(q), scene.table.shape[1] * shape.page // shape.group), torch.float32)
    for token in sample(len(q)):
        if visible := shape.keys_seen(scene.rows[token][1]):
            inputs = cache.index, scene.pages_of(token), visible, q[token]
            expected = reference.score_row(*inputs, weights[token])
            # Signed weights can cancel in a short row, so such a row is measured against its terms.
            size = expected if visible > 16 else reference.score_row(*inputs, weights[token].abs())
            error = float((scores[token, :visible] - expected).norm() / size.norm().clamp(min=1e-30))
            assert error < SCORE_ERROR, f"token {token}, which sees {visible} positions, is off by {error}"


def picked_keys(shape, tokens):
    budget = shape.topk // shape.group - (shape.groups == "own")
    return min(budget, shape.keys_seen(tokens))


def assert_counts(shape, scene, slots):
    width = -(-(shape.topk + shape.ratio - 1) // 128) * 128 if shape.groups == "tail" else shape.topk
    assert (slots.shape, slots.dtype) == ((len(scene.rows), width), torch.int32)
    tails = [tokens - shape.keys_seen(tokens) * shape.group if shape.groups else 0 for _, tokens in scene.rows]
    counts = [
        picked_keys(shape, tokens) * shape.group + tail for (_, tokens), tail in zip(scene.rows, tails, strict=True)
    ]
    assert (slots >= 0).sum(1).tolist() == counts


def is_selection(shape, scene, token, row, slots):
    tokens = scene.rows[token][1]
    rule = picked_keys(shape, tokens), shape.first, shape.last, shape.group
    return reference.is_right_selection(row, tokens, scene.pages_of(token), shape.page, slots[token], *rule)


def assert_top_k(shape, scene, scores, slots):
    assert_counts(shape, scene, slots)
    for token in sample(len(slots)):
        row = scores[token, : shape.keys_seen(scene.rows[token][1])]
        assert is_selection(shape, scene, token, row, slots), f"token {token}, with {len(row)} keys, missed its best"


def favouring(chosen, scores):
    """Reference scores, under which a pick may miss the cut by no more than the scores' own error."""
    return scores + chosen * 4 * SCORE_ERROR * scores[scores.isfinite()].square().mean().sqrt().nan_to_num()


def assert_select(shape, cache, scene, q, weights, slots, tokens=None):
    assert_counts(shape, scene, slots)
    for token in sample(len(slots)) if tokens is None else tokens:
        pages, keys = scene.pages_of(token), shape.keys_seen(scene.rows[token][1])
        scores = reference.score_row(cache.index, pages, keys, q[token], weights[token]) if keys else q.new_zeros(0)
        firsts = reference.slots_of(pages, torch.arange(keys, device=pages.device) * shape.group, shape.page)
        row = favouring(torch.isin(firsts, slots[token].long()), scores)
        assert is_selection(shape, scene, token, row, slots), f"token {token} missed a better position"


def _pow2_above(values):
    return 2.0 ** torch.log2(values.double().cpu()).sub(1e-12).ceil().to(values.device)


def expected_kv_rows(shape, latent, rope):
    tail = [rope] if shape.rope else [latent.new_zeros(len(latent), 64)] if shape.padded else []
    if shape.dtype == "bf16":
        return as_bytes(torch.cat([latent, *tail], 1))
    if shape.latent == 448:  # its data, then its scales
        tiles = latent.double().unflatten(1, (7, 64))
        scales = _pow2_above(tiles.abs().amax(2).clamp(min=1e-4) / 448)
        exponents = torch.nn.functional.pad(scales.log2().round() + 127, (0, 1)).byte()
        return torch.cat(
            [as_bytes((tiles / scales[..., None]).float().to(E4M3).flatten(1)), as_bytes(rope), exponents], 1
        )
    tiles = latent.double().unflatten(1, (4, 128))
    scales = _pow2_above((tiles.abs().amax(2) / 448).clamp(min=1e-4))
    values = (tiles / scales[..., None]).float().to(E4M3).flatten(1)
    return torch.cat([as_bytes(part) for part in (values, scales.float(), *tail)], 1)


def expected_index_keys(shape, keys):
    """What `reference.read_index` should find."""
    if shape.index_dtype == "fp8":
        return reference.round_index_query(keys)
    groups = keys.double().unflatten(1, (4, 32))
    scales = _pow2_above(groups.abs().amax(2, keepdim=True).clamp(min=1e-4) / 6)
    even_codes_first = torch.tensor([0, 1, 2, 4, 0.5, 1.5, 3, 6], dtype=torch.float64, device=keys.device)
    nearest = even_codes_first[((groups / scales).abs()[..., None] - even_codes_first).abs().argmin(-1)]
    return (nearest * groups.sign() * scales).flatten(1)


def assert_written(shape, cache, latent, rope, keys, slots, *, rest_is_poison=True):
    kept = (slots >= 0) & (slots < cache.num_pages * shape.page)
    pages, offsets = slots[kept].long() // shape.page, slots[kept].long() % shape.page
    count = len(pages)
    if latent is not None:
        rows = cache.kv.view(torch.uint8)[pages, offsets]
        assert torch.equal(rows, expected_kv_rows(shape, latent, rope)[kept])
    if keys is not None and count:
        stored = reference.read_index(cache.index, pages).unflatten(0, (count, shape.page))
        assert torch.equal(stored[torch.arange(count), offsets], expected_index_keys(shape, keys)[kept])
    if rest_is_poison:
        untouched = torch.ones(cache.num_pages, shape.page, dtype=torch.bool, device=slots.device)
        untouched[pages, offsets] = False
        index, key_bytes = cache.index.flatten(1), cache.index.shape[2] - 4
        regions = (part.unflatten(1, (shape.page, -1)) for part in index.tensor_split([shape.page * key_bytes], 1))
        for region, given in zip((cache.kv.view(torch.uint8), *regions), (latent, keys, keys), strict=True):
            assert ((region if given is None else region[untouched]) == 0xFF).all(), "other bytes were written"
