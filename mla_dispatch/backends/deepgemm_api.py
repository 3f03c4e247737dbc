"""One way to call DeepGEMM's MQA kernels, whichever of its signatures the build has."""

from torch import Tensor

from mla_dispatch.backends.padding import vendor_module
from mla_dispatch.backends.paged_scores import Mqa, Paging
from mla_dispatch.backends.paging import Query
from mla_dispatch.facts import INDEX_FP4
from mla_dispatch.ops.binding import Binding


class DeepGemm(Mqa):
    def __init__(self, binding: Binding) -> None:
        assert binding.library is not None
        assert binding.gpu is not None
        self._module = vendor_module(binding)
        self._page_size = binding.problem.index_layout.page_size
        symbols, features = binding.library.symbols, binding.library.features
        self._takes_pairs = binding.problem.index_format == INDEX_FP4 or "fp8_paged_mqa_logits" not in symbols
        prefix = "fp8_fp4" if self._takes_pairs else "fp8"
        self._paged = getattr(self._module, f"{prefix}_paged_mqa_logits")
        self._ragged = getattr(self._module, f"{prefix}_mqa_logits", None)
        # Every build that can clean its logits is told not to: the 2-D paged kernel asserts, and it costs a pass.
        self._cleans = not self._takes_pairs or "clean_logits" in symbols["fp8_fp4_paged_mqa_logits"]
        self._flat_lengths = "one_length_per_request" in features
        datacenter_blackwell = binding.gpu.sm // 10 == 10
        self.has_ragged = self._ragged is not None
        self.wants_requests = datacenter_blackwell and not self._cleans
        self.pairs_tokens = not self.wants_requests
        self.schedules_by_row = not datacenter_blackwell

    def sm_count(self) -> int:
        return self._module.get_num_sms()

    def schedule(self, lengths: Tensor, requests: Tensor | None) -> Tensor:
        options = {} if requests is None else {"indices": requests}
        return self._module.get_paged_mqa_logits_metadata(
            self._lengths(lengths), self._page_size, self.sm_count(), **options
        )

    def paged(self, query: Query, index: Tensor, weights: Tensor, paging: Paging) -> Tensor:
        lengths, table, schedule, requests = paging
        values, scales = (None if part is None else part.unflatten(0, lengths.shape) for part in query)
        options: dict[str, object] = {"clean_logits": False} if self._cleans else {}
        if requests is not None:
            options["indices"] = requests
        q = (values, scales) if self._takes_pairs else values
        width = table.shape[1] * self._page_size
        return self._paged(q, index.unsqueeze(2), weights, self._lengths(lengths), table, schedule, width, **options)

    def ragged(self, query: Query, keys: Tensor, scales: Tensor, weights: Tensor, bounds: Tensor) -> Tensor:
        assert self._ragged is not None
        options = {"clean_logits": False} if self._cleans else {"max_seqlen_k": len(keys)}
        q = query if self._takes_pairs else query[0]
        return self._ragged(q, (keys, scales), weights, bounds[0], bounds[1], **options)

    def _lengths(self, lengths: Tensor) -> Tensor:
        return lengths[:, -1].contiguous() if self._flat_lengths else lengths
