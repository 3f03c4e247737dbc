"""Options that several commands share."""

import argparse
import re
from fractions import Fraction

from mla_dispatch.cli.hub import fetch_config, is_model_id
from mla_dispatch.model_config import PRESETS
from mla_dispatch.spec import ModelSpec

DEFAULT_MODEL = "deepseek-v3.2"
PREFIXES = ("", "k", "m", "g", "t")


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


def token_count(text: str) -> int:
    count = _scaled(text, r"(?P<prefix>[km]?)")
    if count < 1 or (count.denominator > 1 and text.strip()[-1].isdigit()):
        raise argparse.ArgumentTypeError(f"must be a positive integer such as 4096, 128k or 1M, got {text!r}")
    return int(count)


def byte_count(text: str) -> int:
    count = _scaled(text, r"(?=[a-z])(?P<prefix>[kmgt]?)(i?b|i)?")
    if count < 1:
        raise argparse.ArgumentTypeError(f"must be a size with its unit, such as 40G or 512MiB, got {text!r}")
    return int(count)


def _scaled(text: str, unit: str) -> Fraction:
    """0 if it is no such number. Prefixes count in 1,024s, as contexts and GPUs' memory are quoted."""
    number = r"[0-9]{1,18}|[0-9]{1,3}([,_][0-9]{3}){1,5}"
    if not (found := re.fullmatch(rf"(?P<number>({number})(\.[0-9]{{1,9}})?) ?{unit}", text.strip().lower())):
        return Fraction(0)
    value = Fraction(found["number"].replace(",", "")) * 1024 ** PREFIXES.index(found["prefix"])
    return value if value < 1 << 62 else Fraction(0)


def config_source(model: str) -> str:
    return fetch_config(model.strip()) if is_model_id(model.strip()) else model


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    """A command that wants other defaults calls `parser.set_defaults` afterwards."""
    parser.add_argument(
        "--model",
        default=DEFAULT_MODEL,
        metavar="M",
        help=f"a preset ({', '.join(PRESETS)}), a config.json or its folder, or a Hugging Face model id",
    )
    parser.add_argument("--tp", type=positive_int, default=1, metavar="N", help="tensor-parallel ranks")
    parser.add_argument("--layer", type=int, metavar="N", help="a layer of the kind to plan for, if there are several")
    parser.add_argument("--kv-cache-dtype", default="auto", metavar="D", help="auto, fp8 or bf16")


def spec_from(args: argparse.Namespace) -> ModelSpec:
    return ModelSpec.from_config(config_source(args.model), tensor_parallel=args.tp, layer=args.layer)
