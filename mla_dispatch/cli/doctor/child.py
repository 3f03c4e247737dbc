"""The process in which the doctor imports libraries and launches kernels."""

import faulthandler
import resource
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import NamedTuple

import torch

from mla_dispatch.matrix.decision import Candidate, Decision
from mla_dispatch.ops.samples import Call
from mla_dispatch.ops.workspace import Workspace
from mla_dispatch.runtime.executor import bind_candidate
from mla_dispatch.runtime.trial import describe_error, is_out_of_memory, run_sample, synchronize

GRACE_SECONDS = 30


@dataclass(frozen=True)
class Job:
    decision: Decision
    candidate: Candidate
    device: torch.device
    calls: tuple[Call, ...]
    max_error: float


class Answer(NamedTuple):
    passed: bool | None  # None: nothing was learnt
    detail: str


def serve(descriptor: int, seconds: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with Connection(descriptor) as parent, suppress(EOFError):
        parent.send("ready")
        while True:
            task = parent.recv()
            # If the parent is killed, a hung kernel must not hold the GPU for good.
            faulthandler.dump_traceback_later(seconds + GRACE_SECONDS, exit=True)
            parent.send(task())
            faulthandler.cancel_dump_traceback_later()


def examine(job: Job) -> Answer:
    device, worst = job.device, 0.0
    try:
        torch.zeros(1, device=device)
    except RuntimeError as error:  # as on a GPU in exclusive mode that a server holds
        return Answer(None, f"the device cannot be used: {describe_error(error)}")
    try:
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            kernel = bind_candidate(job.decision, job.candidate, device, Workspace(device))
            for call in job.calls:
                measure = run_sample(job.decision.problem, device, call, kernel)
                synchronize(device)
                worst = max(worst, measure())
                if worst > job.max_error:
                    where = f"{call.route}, {call.tokens} tokens"
                    return Answer(
                        False, f"wrong values: relative error {worst:.1e}, above {job.max_error:.0e} ({where})"
                    )
    except Exception as error:
        return Answer(None if is_out_of_memory(error) else False, describe_error(error))
    return Answer(True, f"relative error {worst:.1e}" if worst else "exact")
