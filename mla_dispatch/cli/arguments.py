"""Options that several commands share."""

import argparse

from mla_dispatch.model_config import PRESETS
from mla_dispatch.spec import ModelSpec

DEFAULT_MODEL = "deepseek-v3.2"


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    """A command that wants other defaults calls `parser.set_defaults` afterwards."""
    parser.add_argument(
        "--model",
        default=DEFAULT_MODEL,
        metavar="M",
        help=f"a preset ({', '.join(PRESETS)}), a config.json or its folder",
    )
    parser.add_argument("--tp", type=positive_int, default=1, metavar="N", help="tensor-parallel ranks")
    parser.add_argument("--kv-cache-dtype", default="auto", metavar="D", help="auto, fp8 or bf16")


def spec_from(args: argparse.Namespace) -> ModelSpec:
    return ModelSpec.from_config(args.model, tensor_parallel=args.tp)
