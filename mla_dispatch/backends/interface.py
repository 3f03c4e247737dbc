# SHIM
from typing import Any as Attend, Any as Scores, Any as TopK, Any as Write  # noqa
from mla_dispatch.ops.binding import Binding  # noqa
