import numpy as np
import pytest
import torch

import mla_dispatch as md
from mla_dispatch import reference

TABLE = torch.arange(12, dtype=torch.int32).view(4, 3)
LENGTHS = torch.tensor([9, 0, -(2**31), 2], dtype=torch.int32)


@pytest.mark.parametrize("new", [1, 3, [4, 0, 2, 3]])
@pytest.mark.parametrize("most", [1, 2, 5, 100])
def test_pieces_see_what_the_whole_batch_sees(new, most):
    ragged = isinstance(new, list)
    batch = (md.Batch.ragged if ragged else md.Batch.decode)(TABLE, LENGTHS, new)
    rows = reference.visible_lengths(LENGTHS.tolist(), new if ragged else [new] * 4)
    found = []
    for tokens, piece in batch.chunks(most):
        assert (tokens.start, tokens.stop) == (len(found), len(found) + piece.num_tokens)
        assert piece.num_tokens <= most
        found += zip((piece.block_table[piece.requests(), 0] // 3).tolist(), piece.visible(99).tolist(), strict=True)
    assert found == rows


@pytest.mark.parametrize("query_lens", [np.array([1, 2, 0, 1]), torch.tensor([1, 2, 0, 1]), (1, 2, 0, 1)])
def test_query_lens_may_be_any_host_sequence(query_lens):
    assert md.Batch.ragged(TABLE, LENGTHS, query_lens).requests().tolist() == [0, 1, 1, 3]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: md.Batch.decode(TABLE.long(), LENGTHS), "block_table must be .*int32"),
        (lambda: md.Batch.decode(TABLE[0], LENGTHS), "block_table must be"),
        (lambda: md.Batch.decode(TABLE, LENGTHS[1:]), r"seq_lens must be a tensor of shape \[4\]"),
        (lambda: md.Batch.decode(TABLE, LENGTHS.tolist()), "seq_lens must be .*got list"),
        (lambda: md.Batch.decode(TABLE, LENGTHS, 0), "next_n must be"),
        (lambda: md.Batch.decode(TABLE, LENGTHS, 1.0), "next_n must be"),
        (lambda: md.Batch.ragged(TABLE, LENGTHS, [1, 2]), "list of 4 non-negative"),
        (lambda: md.Batch.ragged(TABLE, LENGTHS, [1, 2, -1, 0]), "list of 4 non-negative"),
        (lambda: md.Batch.ragged(TABLE, LENGTHS, [1, 2, 0.5, 0]), "list of 4 non-negative"),
        (lambda: md.Batch.ragged(TABLE, LENGTHS, 4), "list of 4 non-negative"),
        (lambda: md.Batch.ragged(TABLE, LENGTHS, [10**12, 0, 0, 0]), "above the limit"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(md.MLADispatchError, match=message):
        make()
