"""Every released name is still there, and still takes the calls that it took."""

import pkgutil
from inspect import Parameter, signature
from operator import attrgetter

import pytest
import torch

import mla_dispatch as md
from tests.release.frozen import ENVIRONMENT, cpu_plan, read

NAMES = read("names.json")


def describe(function):
    """Parameters as "name" or "name=default": those that may be given in order, then those that must be named."""
    described = {"ordered": [], "named": []}
    for parameter in signature(function).parameters.values():
        stars = "*" if parameter.kind is Parameter.VAR_POSITIONAL else ""
        default = "" if parameter.default is Parameter.empty else f"={parameter.default!r}"
        if parameter.name != "self" and parameter.kind is not Parameter.VAR_KEYWORD:
            group = "named" if parameter.kind is Parameter.KEYWORD_ONLY else "ordered"
            described[group].append(stars + parameter.name + default)
    return described


def breaks(old, new):
    """How a call that fitted `old` could fail on `new`, or mean something else."""

    def defaults(described):
        return {entry.partition("=")[0]: entry.partition("=")[2] for entry in described["ordered"] + described["named"]}

    was, now = defaults(old), defaults(new)
    old_order, new_order = list(was)[: len(old["ordered"])], list(now)[: len(new["ordered"])]
    return [
        *([f"the order is now {new_order}"] if new_order[: len(old_order)] != old_order else []),
        *(f"{name} is gone" for name in was if name not in now),
        *(
            f"{name} no longer defaults to {was[name]}"
            for name in was
            if was[name] not in ("", now.get(name, was[name]))
        ),
        *(f"{name} is new and required" for name in now if name not in was and not now[name] and name[0] != "*"),
    ]


def instances():
    plan = cpu_plan()
    table = torch.zeros(1, 1, dtype=torch.int32)
    return {
        "Plan": plan,
        "ModelSpec": plan.spec,
        "Cache": plan.allocate_cache(1),
        "Batch": md.Batch.decode(table, table[0]),
        "HostCache": md.HostCache(plan, 1, 1 << 20, 64, staging_bytes=1 << 20),
        "Environment": md.Environment.from_json(ENVIRONMENT.read_text()),
        "DecodeGraphs": md.DecodeGraphs,
    }


def test_every_export_is_kept():
    assert set(NAMES["exports"]) <= set(md.__all__) <= set(dir(md))
    assert isinstance(md.__version__, str)


@pytest.mark.parametrize("name", NAMES["signatures"])
def test_a_released_call_still_fits(name):
    if ".transformers" in name:
        pytest.importorskip("transformers")
    assert not breaks(NAMES["signatures"][name], describe(pkgutil.resolve_name(name)))


def test_every_attribute_is_kept():
    for kind, instance in instances().items():
        for name in NAMES["attributes"][kind]:
            assert not callable(attrgetter(name)(instance)), f"{kind}.{name} became a method"


@pytest.mark.parametrize("name", NAMES["errors"])
def test_an_error_is_caught_by_what_caught_it(name):
    error = pkgutil.resolve_name(f"mla_dispatch.errors:{name}")
    assert set(NAMES["errors"][name]) <= {base.__name__ for base in error.__mro__}


@pytest.mark.parametrize(("option", "spelling", "meaning"), NAMES["spellings"])
def test_a_formats_spelling_keeps_its_meaning(option, spelling, meaning):
    plan = cpu_plan(**{option: spelling})
    assert (plan.cache_format if option == "kv_cache_dtype" else plan.index_format) == meaning


@pytest.mark.parametrize("preset", NAMES["presets"])
def test_a_preset_keeps_its_geometry(preset):
    spec, released = md.ModelSpec.from_config(preset), NAMES["presets"][preset]
    assert {name: getattr(spec, name) for name in released} == pytest.approx(released, rel=1e-12)


@pytest.mark.parametrize(
    ("changed", "fits"),
    [
        (lambda a, b=1, d=0, *, e=0, c=2: None, True),
        (lambda a=0, b=1, c=2: None, True),
        (lambda b=1, a=0, *, c=2: None, False),
        (lambda a, *, b=1, c=2: None, False),
        (lambda a, b=3, *, c=2: None, False),
        (lambda a, b, *, c=2: None, False),
        (lambda a, b=1: None, False),
        (lambda a, b=1, *, c=2, d: None, False),
    ],
)
def test_only_additions_count_as_fitting(changed, fits):
    assert (not breaks(describe(lambda a, b=1, *, c=2: None), describe(changed))) == fits
