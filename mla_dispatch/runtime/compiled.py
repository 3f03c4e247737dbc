"""A plan's ops under torch.compile. Each call becomes one opaque node, which calls the plan eagerly when it runs.

Nodes take only tensors and plain values, so a plan travels as a number, and the arguments as their tensors, their
numbers and a text that says how to put them together. The shapes of the results are arguments too: a cached graph must
not depend on which plan had that number.
Plans ask `is_dynamo_compiling`, since `is_compiling` is also true in one thread while another compiles.
"""

import ast
import functools
import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from mla_dispatch.errors import InputError
from mla_dispatch.inputs.arguments import expect
from mla_dispatch.inputs.batch import Batch
from mla_dispatch.inputs.cache import Cache
from mla_dispatch.ops.tensors import Result
from mla_dispatch.problem import CacheTraits

_plans: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_numbers = itertools.count(2)  # torch.compile specializes on 0 and 1


class Tracer:
    """What torch.compile traces in place of a plan's ops."""

    def __init__(self, plan: Any) -> None:
        self._number = next(_numbers)
        _plans[self._number] = plan

    def call(self, method: str, results: Sequence[Result], out: Any, *arguments: Any, **keywords: Any) -> Any:
        """`out` is None, a tensor, or a tuple with either for each result."""
        parts = _Parts()
        form = parts.add((arguments, tuple(keywords.values())))
        kinds = " ".join([f"{len(shape)},{dtype}" for shape, dtype in results])
        sizes = [size for shape, _ in results for size in shape]
        found = [*_call(self._number, " ".join([method, *keywords]), form, parts.tensors, parts.numbers, kinds, sizes)]
        outs = out if isinstance(out, tuple | list) else (out,)
        for position, target in enumerate(outs):
            if target is not None:
                result = found[position]
                found[position] = expect("out", target, tuple(result.shape), (result.dtype,), result.device)
                target.copy_(result)
        return found[0] if len(found) == 1 else tuple(found)

    def change(self, method: str, cache: Cache, *arguments: Any) -> None:
        """For an op that writes to `cache`, and returns nothing."""
        written, parts = _Parts(), _Parts()
        form = f"({written.add(cache)}, {parts.add(arguments)})"
        _change(self._number, method, form, written.tensors, parts.tensors, parts.numbers)


class _Parts:
    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.numbers: list[int] = []

    def add(self, value: Any) -> str:
        """Takes `value` apart, and gives the literal from which `_assemble` makes it again."""
        if value is None or isinstance(value, bool):
            return str(value)
        if isinstance(value, Tensor):
            self.tensors.append(value.detach() if value.requires_grad else value)
            return "'tensor'"
        if isinstance(value, int):
            self.numbers.append(value)
            return "'number'"
        if isinstance(value, tuple | list):
            return "(" + "".join([f"{self.add(part)}, " for part in value]) + ")"
        if isinstance(value, Cache):
            traits = ", ".join([f"'{trait}'" if isinstance(trait, str) else str(trait) for trait in value.traits])
            return f"['cache', {self.add((value.kv, value.index))}, ({traits}), '{value.geometry}']"
        if isinstance(value, Batch):
            host_map = None if value.host_map is None else torch.from_numpy(value.host_map)
            held = value.block_table, value.seq_lens, value.num_tokens, value.next_n, host_map, value.token_map
            return f"['batch', {self.add((*held, value.device_query_lens, value.most_seen))}]"
        raise InputError(f"an op takes tensors, caches and batches, got {type(value).__name__}")


def _assemble(form: Any, tensors: Iterator[Tensor], numbers: Iterator[int]) -> Any:
    match form:
        case "tensor":
            return next(tensors)
        case "number":
            return next(numbers)
        case tuple():
            return tuple([_assemble(part, tensors, numbers) for part in form])
        case ["cache", parts, traits, geometry]:
            kv, index = _assemble(parts, tensors, numbers)
            return Cache(kv, index, CacheTraits(*traits), geometry)
        case ["batch", parts]:
            table, lengths, tokens, next_n, host_map, token_map, counts, most_seen = _assemble(parts, tensors, numbers)
            maps = None if host_map is None else host_map.numpy(), token_map
            return Batch(table, lengths, tokens, next_n, (), *maps, device_query_lens=counts, most_seen=most_seen)
    return form


_read_form = functools.cache(ast.literal_eval)


@custom_op("mla_dispatch::call", mutates_args=())
def _call(
    plan: int, names: str, form: str, tensors: list[Tensor], numbers: list[int], kinds: str, sizes: list[int]
) -> list[Tensor]:
    method, *keywords = names.split()
    arguments, values = _assemble(_read_form(form), iter(tensors), iter(numbers))
    found = getattr(_plans[plan], method)(*arguments, **dict(zip(keywords, values, strict=True)))
    return [result.contiguous() for result in (found if isinstance(found, tuple) else (found,))]


@_call.register_fake
def _(plan: int, names: str, form: str, tensors: list[Tensor], numbers: Any, kinds: str, sizes: Any) -> list[Tensor]:
    remaining, results = iter(sizes), []
    for dimensions, dtype in (kind.split(",torch.") for kind in kinds.split()):
        results.append(
            tensors[0].new_empty([*itertools.islice(remaining, int(dimensions))], dtype=getattr(torch, dtype))
        )
    return results


@custom_op("mla_dispatch::change", mutates_args=("written",))
def _change(
    plan: int, method: str, form: str, written: list[Tensor], tensors: list[Tensor], numbers: list[int]
) -> None:
    cache, arguments = _assemble(_read_form(form), itertools.chain(written, tensors), iter(numbers))
    getattr(_plans[plan], method)(cache, *arguments)
