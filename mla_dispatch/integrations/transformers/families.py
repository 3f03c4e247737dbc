"""The model classes of transformers that `patch` takes, and the signatures that it was written against."""

import inspect
import sys
import warnings
from importlib import import_module
from typing import Any, NamedTuple

from packaging.version import Version

from mla_dispatch.errors import ConfigError

OLDEST, NEWEST = Version("5.17"), Version("5.27")
CACHE_NAMES = ("past_key_values", "cache")  # renamed in 5.24

# The parameters of each forward, in every form that a known release has. A new one is a feature that we would ignore.
MODEL = ("input_ids attention_mask position_ids cache inputs_embeds use_cache",)
ROTATED = "hidden_states position_embeddings attention_mask cache position_ids"
ROTATED_INDEXER = (
    "hidden_states q_resid position_embeddings attention_mask position_ids cache",
    "hidden_states q_resid position_embeddings attention_mask cache",
)
COMPRESSING_INDEXER = (
    "hidden_states q_residual position_ids cache layer_idx",
    "hidden_states q_residual position_ids attention_mask cache",
)


class Family(NamedTuple):
    folder: str
    prefix: str  # of its classes
    attention: str
    indexer: tuple[str, ...]

    @property
    def source(self) -> str:
        return f"transformers.models.{self.folder}.modeling_{self.folder}"

    @property
    def passes_picks(self) -> bool:
        return "prev_topk_indices" in self.attention

    def stock(self, part: str) -> Any:
        return getattr(import_module(self.source), self.prefix + part, None)


V32 = Family("deepseek_v32", "DeepseekV32", ROTATED, ROTATED_INDEXER)
GLM = Family("glm_moe_dsa", "GlmMoeDsa", f"{ROTATED} prev_topk_indices", ROTATED_INDEXER)
HY4 = Family("hy_v4", "HYV4", f"{ROTATED} prev_topk_indices", ROTATED_INDEXER)
GLM_NEXT = Family(
    "glm5_next",
    "Glm5NextText",
    "hidden_states attention_mask cache prev_topk_indices",
    ("hidden_states q_resid attention_mask cache",),
)
V4 = Family(
    "deepseek_v4",
    "DeepseekV4",
    "hidden_states position_embeddings position_ids attention_mask cache",
    COMPRESSING_INDEXER,
)
FAMILIES = (V32, GLM, HY4, GLM_NEXT, V4)


def family_of(decoder: object) -> Family | None:
    """Imports nothing: an instance of a class has its module loaded."""
    for family in FAMILIES:
        if family.source in sys.modules and isinstance(decoder, family.stock("Model") or ()):
            return family
    return None


def parameters(module_class: Any) -> tuple[str, ...]:
    """Those of its forward, without self and **kwargs."""
    found = inspect.signature(module_class.forward).parameters.values()
    return tuple(parameter.name for parameter in found if parameter.kind is not parameter.VAR_KEYWORD)[1:]


def require_known_release(family: Family, version: str) -> None:
    fix = f"install one from {OLDEST} to {NEWEST}, or leave the model unpatched"
    release = Version(".".join(map(str, Version(version).release[:2])))
    if release < OLDEST:
        raise ConfigError(f"transformers {version} is older than patch knows; {fix}")
    for part, forms in (("Model", MODEL), ("Attention", (family.attention,)), ("Indexer", family.indexer)):
        stock = family.stock(part)
        names = parameters(stock) if stock else ()
        if " ".join("cache" if name in CACHE_NAMES else name for name in names) not in forms:
            found = f".forward takes ({', '.join(names)})" if stock else " is missing"
            raise ConfigError(
                f"the signatures of transformers {version} differ from those that patch knows: "
                f"{family.prefix}{part}{found}, in place of ({forms[-1].replace(' ', ', ')}); {fix}"
            )
    if release > NEWEST:
        warnings.warn(
            f"patch has been compared with transformers up to {NEWEST}. The signatures of {version} are the same, "
            "but its arithmetic may not be: compare the logits before and after patch",
            stacklevel=3,
        )
