"""A sparse MLA layer whose heads are split across ranks.

    torchrun --standalone --nproc-per-node 2 examples/head_sharded_layer.py [--save output.pt]

Every rank keeps the whole cache and runs the whole indexer. It attends with its own heads, and one all-reduce
sums the output projection. Uses NCCL with a GPU for each rank, and gloo on the CPU otherwise.
"""

import argparse
import os

import torch
import torch.distributed as dist

import mla_dispatch as md

HEADS, INDEX_HEADS, HIDDEN, TOKENS, TOPK = 16, 8, 256, 192, 64


def layer(device: torch.device, group: dist.ProcessGroup | None = None) -> torch.Tensor:
    """The layer's output for one prompt. Without a group, one process computes all heads."""
    rank, ranks = (0, 1) if group is None else (group.rank(), group.size())
    spec = md.ModelSpec(num_heads=HEADS // ranks, index_heads=INDEX_HEADS, topk=TOPK, softmax_scale=0.1352)
    # Deterministic, so that the ranks break ties alike and all heads attend to the same tokens.
    plan = md.plan(spec, "fp8", device=device, max_tokens=TOKENS, max_context=TOKENS, deterministic=True, group=group)

    generator = torch.Generator().manual_seed(0)  # stands in for the model's projections, alike on every rank

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator).to(device, torch.bfloat16)

    mine = slice(rank * spec.num_heads, (rank + 1) * spec.num_heads)
    q, output_weights = random(TOKENS, HEADS, 576)[:, mine], random(HEADS, 512, HIDDEN)[mine]

    pages = TOKENS // plan.page_size
    cache = plan.allocate_cache(pages)
    table = torch.arange(pages, dtype=torch.int32, device=device)[None]
    batch = md.Batch.ragged(table, table.new_tensor([TOKENS]), [TOKENS])

    plan.write(cache, random(TOKENS, 512), random(TOKENS, 64), random(TOKENS, 128), plan.new_slots(batch))
    slots = plan.select(cache, random(TOKENS, INDEX_HEADS, 128), random(TOKENS, INDEX_HEADS), batch)
    output = torch.einsum("thd,hdo->to", plan.attend(cache, q, slots).float(), output_weights.float())
    if group is not None:
        dist.all_reduce(output, group=group)
    return output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--save", help="a file for the output tensor")
    args = parser.parse_args()
    if "LOCAL_RANK" not in os.environ or HEADS % int(os.environ["WORLD_SIZE"]):
        parser.error(f"start this with torchrun, on a number of ranks that divides {HEADS}")

    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    output = layer(device, dist.group.WORLD)
    if dist.get_rank() == 0:
        print(f"{dist.get_world_size()} ranks on {device.type}: output {list(output.shape)}, norm {output.norm():.1f}")
        if args.save:
            torch.save(output.cpu(), args.save)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
