"""A Batch, as the kernels take it."""

from mla_dispatch.inputs.batch import Batch
from mla_dispatch.picking import Visibility


def batch_arguments(batch: Batch) -> dict[str, int]:
    """`requests` and `later` are the rows of the token map, and null in a decode batch."""
    table, lengths, token_map = batch.block_table, batch.seq_lens, batch.token_map
    table_stride, page_step = table.stride()
    return {
        "table": table.data_ptr(),
        "table_stride": table_stride,
        "page_step": page_step,
        "seq_lens": lengths.data_ptr(),
        "length_step": lengths.stride(0),
        "requests": 0 if token_map is None else token_map.data_ptr(),
        "later": 0 if token_map is None else token_map.data_ptr() + 4 * token_map.stride(0),
        "most_seen": 0 if batch.most_seen is None else batch.most_seen.data_ptr(),
        "next_n": batch.next_n,
    }


def visibility_defines(visibility: Visibility) -> dict[str, int]:
    """For visibility.cuh."""
    return {name.upper(): value for name, value in visibility._asdict().items()}
