"""The kernel of `TritonPacker`, apart so that the host cache works without Triton."""

import triton
import triton.language as tl

BLOCK = tl.constexpr(2048)
FIELDS = tl.constexpr(4)


@triton.jit(do_not_specialize=["record_words", "first"])
def move_pages(table: tl.tensor, records: tl.tensor, record_words: int, first: int, PACK: tl.constexpr) -> None:
    """`table` holds each part's address, page stride, page size and offset in a record, then the page numbers."""
    record, entry = tl.program_id(0).to(tl.int64), table + FIELDS * tl.program_id(1)
    word_bytes: tl.constexpr = records.dtype.element_ty.primitive_bitwidth // 8
    page = tl.load(table + FIELDS * tl.num_programs(1) + first + record)
    cached = (tl.load(entry) + page * tl.load(entry + 1)).to(records.dtype)
    words = tl.load(entry + 2) // word_bytes
    packed = records + record * record_words + tl.load(entry + 3) // word_bytes
    start = words * 0
    while start < words:
        at = start + tl.arange(0, BLOCK)
        if PACK:
            tl.store(packed + at, tl.load(cached + at, mask=at < words), mask=at < words)
        else:
            tl.store(cached + at, tl.load(packed + at, mask=at < words), mask=at < words)
        start += BLOCK
