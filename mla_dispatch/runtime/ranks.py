"""Makes the ranks of a process group agree on a plan, or fail together.

Every rank takes part in every exchange, and what happens next depends only on what was exchanged.
So no rank waits for one that has left.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any, cast

import torch
import torch.distributed as dist

from mla_dispatch import errors
from mla_dispatch.errors import ConfigError, MLADispatchError, NoKernelError, require_positive_int
from mla_dispatch.facts import BF16, FP8_DS_MLA
from mla_dispatch.problem import LIMITS, Shard
from mla_dispatch.runtime.plan import Plan
from mla_dispatch.runtime.shards import Exchange

PlanHere = Callable[[str | torch.dtype], Plan]  # from a cache dtype


@dataclass(frozen=True)
class _Planned:
    auto: bool
    cache_format: str
    cudagraph: bool
    common: dict[str, object]  # the options that must be equal


@dataclass(frozen=True)
class _Failed:
    """An exception as text, since not every exception survives pickling."""

    kind: str
    message: str


def plan_together(group: Any, kv_cache_dtype: str | torch.dtype, plan_here: PlanHere) -> Plan:
    """This rank's plan, with the cache format and the answer on CUDA graphs that all ranks can keep."""
    plan, reports = _plan_with(group, plan_here, kv_cache_dtype)
    for option in next(iter(reports.values())).common:  # `shard` comes before the options that only it makes common
        _require_equal(option, {rank: report.common[option] for rank, report in reports.items()})

    if len({report.cache_format for report in reports.values()}) > 1:
        asked = {rank: report.cache_format for rank, report in reports.items() if not report.auto}
        _require_equal("kv_cache_dtype", asked)
        del plan  # its workspace makes room for the next one
        if asked:
            plan, reports = _plan_with(group, plan_here, next(iter(asked.values())))
        else:
            try:  # 'auto' differs because some GPU's fast kernels read only fp8_ds_mla
                plan, reports = _plan_with(group, plan_here, FP8_DS_MLA)
            except (NoKernelError, ConfigError):
                plan, reports = _plan_with(group, plan_here, BF16)

    eager = [rank for rank, report in reports.items() if not report.cudagraph]
    if eager and plan.cudagraph:
        plan.forbid_capture(f"{_name(eager)} cannot capture; plan.explain() there says why")
    if plan._problem.shard:
        _connect(group, plan)
    return plan


def shard_of(group: Any, kind: Any, interleave: int) -> Shard | None:
    if not isinstance(kind, str | None) or kind not in (None, "indexer", "context"):
        raise ConfigError(f"shard must be None, 'indexer' or 'context', got {kind!r}")
    require_positive_int("interleave", interleave)
    if interleave > LIMITS["page_size"]:
        raise ConfigError(f"interleave is {interleave:,}, above the limit of {LIMITS['page_size']:,}")
    if interleave != 1 and kind != "context":
        raise ConfigError("interleave deals out the context, so it needs shard='context'")
    if kind is None:
        return None
    if group is None:
        raise ConfigError(f"shard={kind!r} needs the ranks that share the work; pass group=, such as group.WORLD")
    return Shard(cast(Any, kind), dist.get_rank(group), dist.get_world_size(group), interleave)


def _common_options(plan: Plan) -> dict[str, object]:
    problem, shard = plan._problem, plan._problem.shard
    common = {
        "index_cache_dtype": plan.index_format,
        "page_size": plan.page_size,
        "batch_invariant": problem.batch_invariant,
        "shard": shard and shard.kind,
    }
    if shard:
        common |= {"interleave": shard.interleave, **problem.plan_options(), **asdict(plan.spec), "check": plan._check}
    return common


def _connect(group: Any, plan: Plan) -> None:
    """NCCL connects ranks at the first exchange of each kind, which must not be under capture."""
    exchange = Exchange(group)
    try:
        exchange.trade(exchange.gather(torch.zeros(4, dtype=torch.int32, device=plan.device)))
    except RuntimeError as error:
        raise ConfigError(f"group cannot exchange tensors on {plan.device}; use NCCL, or gloo: {error}") from error
    if plan.cudagraph and "nccl" not in dist.get_backend(group):
        plan.forbid_capture(f"its ranks exchange through {dist.get_backend(group)}, and only NCCL can be captured")


@contextmanager
def failing_together(group: Any) -> Iterator[None]:
    """Wraps work that precedes an exchange. If it raises, the other ranks raise too. None is no group."""
    if group is None:
        yield
        return
    _require_member(group)
    try:
        yield
    except Exception as error:
        _exchange(group, _Failed(type(error).__name__, str(error)), cause=error)


def _require_member(group: Any) -> None:
    if not dist.is_available() or not dist.is_initialized():
        raise ConfigError("group was given, but torch.distributed is not initialized; call init_process_group first")
    if group is dist.GroupMember.NON_GROUP_MEMBER:
        raise ConfigError(f"rank {dist.get_rank()} is not in group; only its members may plan with it")
    if not isinstance(group, dist.ProcessGroup):
        raise ConfigError(
            f"group must be a ProcessGroup, such as torch.distributed.group.WORLD, got {type(group).__name__}"
        )


def _plan_with(group: Any, plan_here: PlanHere, kv_cache_dtype: str | torch.dtype) -> tuple[Plan, dict[int, _Planned]]:
    with failing_together(group):
        plan = plan_here(kv_cache_dtype)
    auto = str(kv_cache_dtype).strip().lower() == "auto"
    return plan, _exchange(group, _Planned(auto, plan.cache_format, plan.cudagraph, _common_options(plan)))


def _exchange(group: Any, mine: _Planned | _Failed, cause: Exception | None = None) -> dict[int, _Planned]:
    """Every rank's report, by global rank. Raises on all of them if any has failed."""
    ranks = dist.get_process_group_ranks(group)
    gathered: list[Any] = [None] * len(ranks)
    try:
        with torch.inference_mode(False):  # gloo fills its buffers from another thread
            dist.all_gather_object(gathered, mine, group=group)
    except RuntimeError as error:
        raise MLADispatchError(
            f"the ranks could not compare their plans; every rank of group must call plan with it: {error}"
        ) from error

    failures: dict[_Failed, list[int]] = {}
    for rank, report in zip(ranks, gathered, strict=True):
        if isinstance(report, _Failed):
            failures.setdefault(report, []).append(rank)
    if failures:
        lines = [f"{_name(who)} could not plan: {what.kind}: {what.message}" for what, who in failures.items()]
        raise _error_class(next(iter(failures)).kind)("\n".join(lines)) from cause
    return dict(zip(ranks, gathered, strict=True))


def _error_class(kind: str) -> type[MLADispatchError]:
    """The same class on every rank, so that they all take the same `except` branch."""
    found = getattr(errors, kind, None)
    return found if isinstance(found, type) and issubclass(found, MLADispatchError) else MLADispatchError


def _require_equal(option: str, by_rank: dict[int, Any]) -> None:
    if len(set(by_rank.values())) > 1:
        found = ", ".join(f"{value} on rank {rank}" for rank, value in by_rank.items())
        raise ConfigError(f"{option} differs between ranks ({found}); pass the same value on all of them")


def _name(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
