"""vLLM's own scheduler, with too few blocks for its requests."""

import torch

from tests.integrations.vllm import models
from tests.integrations.vllm.checks import assert_each_close, check_step
from tests.integrations.vllm.engine import PAGE

PROMPTS, NEW_TOKENS = (63, 62, 61), 5


def serve(engine):
    """The last output that the layer gave for each request and position, and how often a request lost its blocks."""
    from vllm import SamplingParams
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.outputs import ModelRunnerOutput
    from vllm.v1.request import Request
    from vllm.v1.structured_output import StructuredOutputManager

    config, outputs = engine.config, {}
    config.cache_config.num_gpu_blocks = engine.caches.num_blocks
    scheduler = Scheduler(config, engine.caches, StructuredOutputManager(config), PAGE)
    sampling = SamplingParams(max_tokens=NEW_TOKENS, ignore_eos=True)
    requests = [Request(str(number), [1] * length, sampling, None) for number, length in enumerate(PROMPTS)]
    for request in requests:
        scheduler.add_request(request)
    states = torch.randn(3, 128, 128, generator=torch.Generator().manual_seed(0)).bfloat16()
    while scheduler.has_unfinished_requests():
        scheduled = scheduler.schedule()
        names, counts = list(scheduled.num_scheduled_tokens), list(scheduled.num_scheduled_tokens.values())
        running = [requests[int(name)] for name in names]
        lengths = [request.num_computed_tokens for request in running]
        for row, name in enumerate(names):
            (blocks,) = scheduler.kv_cache_manager.get_block_ids(name)
            engine.tables[0][row, : len(blocks)] = torch.tensor(blocks)
        places = [
            (int(n), p) for n, end, count in zip(names, lengths, counts, strict=True) for p in range(end - count, end)
        ]
        output, _ = check_step(engine, lengths, counts, hidden=torch.stack([states[place] for place in places]))
        outputs |= dict(zip(places, output, strict=True))
        sampled = [[1] * (request.num_computed_tokens == request.num_tokens) for request in running]
        scheduler.update_from_output(scheduled, ModelRunnerOutput(names, sampled))
    return torch.stack([outputs[place] for place in sorted(outputs)]), sum(r.num_preemptions for r in requests)


def test_a_preempted_request_resumes_in_other_blocks_with_the_same_outputs(build):
    options = {"layers": [0], "max_model_len": 128, "enable_prefix_caching": False, "async_scheduling": False}
    (roomy, never), (tight, preemptions) = (
        serve(build(models.generic, num_gpu_blocks_override=blocks, **options).allocate_caches()) for blocks in (9, 5)
    )
    assert never == 0 < preemptions
    assert_each_close(tight, roomy.double())
