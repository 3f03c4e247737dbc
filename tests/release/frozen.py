"""The release's files, and how today's output is held against them."""

import json
from pathlib import Path

import mla_dispatch as md
from mla_dispatch.cli import main

FILES = Path(__file__).parent / "files"
MATRIX = FILES / "matrix.yaml"
ENVIRONMENT = FILES / "environment.json"
SPEC = md.ModelSpec(num_heads=16, index_heads=64, topk=64, softmax_scale=0.125)
ALL_BUT_TORCH = ("flashmla", "flashinfer", "deepgemm", "cuda", "triton")


def read(name):
    return json.loads((FILES / name).read_text())


def cpu_plan(kv_cache_dtype="bf16", spec=SPEC, **options):
    return md.plan(spec, kv_cache_dtype, **{"device": "cpu", "max_context": 256, "disable": ALL_BUT_TORCH, **options})


def doctor(capsys, *arguments, status=0):
    capsys.readouterr()
    assert main(["doctor", "--json", *map(str, arguments)]) == status
    return json.loads(capsys.readouterr().out)


def routes_of(report):
    """Each route's bands, as "rule up to tokens"."""
    return {
        route: ", ".join(
            band["rule"] + (f" up to {band['max_tokens']}" if band["max_tokens"] else "") for band in bands
        )
        for route, bands in (report["ops"] | report["batch_routes"]).items()
    }


def leaves(document, path=()):
    """Every value in a JSON document, by its path."""
    if not isinstance(document, dict | list):
        return {path: document}
    children = document.items() if isinstance(document, dict) else enumerate(document)
    return {at: leaf for key, child in children for at, leaf in leaves(child, (*path, key)).items()}


def lost(old, new):
    """The values of `old` that `new` lacks or has changed. It may have more."""
    kept = leaves(new)
    return {path: value for path, value in leaves(old).items() if path not in kept or kept[path] != value}


def keys_of(document, prefix=""):
    """Every key's dotted path, with a list's items taken together."""
    if isinstance(document, list):
        return {key for item in document for key in keys_of(item, prefix)}
    if not isinstance(document, dict):
        return set()
    return {key for name, child in document.items() for key in (prefix + name, *keys_of(child, f"{prefix}{name}."))}
