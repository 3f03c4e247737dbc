"""Made-up results, for the code that only does arithmetic on them."""

from mla_dispatch.bench.results import Cell, Measurement, Report, Result
from mla_dispatch.probing.environment import Environment, Gpu


def result(suite, shape, times, chosen="ours", alone="ours"):
    """`times` maps a name to microseconds, or to None for a wrong answer. Names that begin with bare are peers."""
    measurements = [
        Measurement(
            name=name,
            kind="peer" if name.startswith("bare") else "own",
            status="ok" if time else "wrong",
            microseconds=time,
        )
        for name, time in times.items()
    ]
    return Result(cell=Cell(suite=suite, shape=shape), measurements=measurements, chosen=chosen, chosen_alone=alone)


def attend(tokens, times, **picks):
    return result("attend", {"cache": "fp8", "heads": 16, "tokens": tokens}, times, **picks)


def report(*results, gpu="Some GPU"):
    return Report(environment=Environment(gpu=Gpu(name=gpu, sm=90, sm_count=1, shared_memory=1)), results=results)
