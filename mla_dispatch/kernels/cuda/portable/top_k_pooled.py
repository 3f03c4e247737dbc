"""The top-k's launch on GPUs where it uses no clusters. top_k.py makes it."""

from collections.abc import Callable

from mla_dispatch.kernels.cuda.launch import Kernel
from mla_dispatch.ops.binding import Binding

LARGEST_TEAM = 16
MAILBOX_BYTES = 65536 + 128
POOLING_KEYS = 24576  # that take one block as long as pooling takes a team

Launch = Callable[[int, int, dict[str, int]], None]  # takes the rows, their most keys, and the kernel's arguments


def pooled_keys(size: int) -> int:
    """On rows longer than this, a team of that size is faster than one block."""
    return POOLING_KEYS * size // max(size - 1, 1)


def pool_size(tokens: int, width: int, sm_count: int) -> int:
    """As many blocks as have an SM each, if a row can be long enough to repay them."""
    size = min(sm_count // tokens, LARGEST_TEAM)
    return size if size > 1 and width > pooled_keys(size) else 1


def launcher(binding: Binding, kernel: Kernel, widest: int) -> Launch:
    assert binding.gpu is not None
    workspace, sm_count = binding.workspace, binding.gpu.sm_count
    pools = pool_size(1, widest, sm_count) > 1
    mailboxes = workspace.hold("top_k mailboxes", sm_count * MAILBOX_BYTES) if pools else None

    def launch(tokens: int, width: int, arguments: dict[str, int]) -> None:
        blocks = pool_size(tokens, width, sm_count)
        if mailboxes is None or blocks == 1:
            kernel(tokens, teams=tokens, team_size=1, **arguments)
            return
        arguments |= {"mailboxes": mailboxes.data_ptr(), "pooled_keys": pooled_keys(blocks)}
        with workspace:
            kernel(tokens * blocks, teams=tokens, team_size=blocks, **arguments)

    return launch
