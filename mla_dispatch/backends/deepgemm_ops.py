"""The indexer's scores on DeepGEMM."""

from mla_dispatch.backends.deepgemm_api import DeepGemm
from mla_dispatch.backends.paged_scores import Scorer
from mla_dispatch.ops.binding import Binding
from mla_dispatch.ops.scores import Scores


def scores(binding: Binding) -> Scores:
    return Scorer(binding, DeepGemm(binding)).run
