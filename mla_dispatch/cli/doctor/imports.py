"""Probes libraries in a child process, so that one that crashes or hangs as it loads does not take the doctor along."""

import sys
from functools import partial

from mla_dispatch.cli.doctor.supervisor import Lost, Supervisor
from mla_dispatch.probing.environment import FATAL_ON_IMPORT, Library
from mla_dispatch.probing.installed import locate
from mla_dispatch.probing.known_libraries import Copy
from mla_dispatch.probing.libraries import probe_copy


def probe_apart(supervisor: Supervisor, copy: Copy) -> Library:
    installation = None if copy.module in sys.modules else locate(copy.module)
    if installation is None:  # nothing is left to load
        return probe_copy(copy)
    answer = supervisor.run(partial(probe_copy, copy))
    if not isinstance(answer, Lost):
        return answer
    distribution, version = installation.distribution(copy.distributions)
    return Library(
        backend=copy.backend,
        module=copy.module,
        status="broken",
        distribution=distribution,
        version=version,
        error=f"on import, {answer.detail}. MLA_DISPATCH_DISABLE={copy.backend} disables it",
        features=(FATAL_ON_IMPORT,),
    )
