import os

import pytest

import mla_dispatch as md
from mla_dispatch.probing.environment import Gpu, Library, Toolchain, Verdict
from mla_dispatch.probing.verdicts import forget_provisional, load_verdicts, store_verdict

GPU = Gpu(name="H100", sm=90, sm_count=132, shared_memory=232448, uuid="a")
LIBRARY = Library(backend="deepgemm", module="some_vendor", status="ok", distribution="vendor", version="1")
HERE = md.Environment(gpu=GPU, toolchain=Toolchain(torch="2.11"), libraries=(LIBRARY,))
FAILED = Verdict(rule="r", module="some_vendor", passed=False, detail="boom", shape={"topk": 64})


def changed(record, **fields):
    return record.model_copy(update=fields)


@pytest.fixture(autouse=True)
def home(monkeypatch, tmp_path):
    monkeypatch.setenv("MLA_DISPATCH_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


def test_a_verdict_holds_for_its_gpu_model_and_build_only():
    store_verdict(HERE, FAILED)
    assert [*load_verdicts(changed(HERE, gpu=changed(GPU, uuid="b", index=1)))] == [FAILED]
    for other in (
        changed(HERE, gpu=changed(GPU, name="B200", sm=100)),
        changed(HERE, gpu=None),
        changed(HERE, toolchain=Toolchain(torch="2.12")),
        changed(HERE, libraries=(changed(LIBRARY, version="2"),)),
    ):
        assert [*load_verdicts(other)] == []


def test_a_rebuild_under_the_same_version_starts_afresh(monkeypatch, tmp_path):
    (tmp_path / "some_vendor.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    store_verdict(HERE, FAILED)
    assert [*load_verdicts(HERE)] == [FAILED]
    os.utime(tmp_path / "some_vendor.py", (1, 1))
    assert [*load_verdicts(HERE)] == []


def test_a_new_verdict_replaces_only_that_of_its_shape():
    other_shape, passed = changed(FAILED, shape={"topk": 128}), changed(FAILED, passed=True)
    for verdict in (FAILED, other_shape, passed):
        store_verdict(HERE, verdict)
    assert sorted(load_verdicts(HERE), key=lambda verdict: verdict.passed) == [other_shape, passed]


def test_only_a_provisional_verdict_is_forgotten():
    for verdict, left in ((FAILED, [FAILED]), (changed(FAILED, provisional=True), [])):
        store_verdict(HERE, verdict)
        forget_provisional(HERE, verdict)
        assert [*load_verdicts(HERE)] == left


@pytest.mark.parametrize(
    "damage", [lambda text: text[:20], lambda text: b"\xff\x00", lambda text: text.replace(b'": 1', b'": 2', 1)]
)
def test_a_damaged_or_newer_file_is_left_out(home, damage):
    store_verdict(HERE, FAILED)
    [file] = home.rglob("*.json")
    file.write_bytes(damage(file.read_bytes()))
    intact = changed(FAILED, rule="other")
    store_verdict(HERE, intact)
    assert [*load_verdicts(HERE)] == [intact]


def test_an_unwritable_store_does_not_stop_planning(home):
    home.write_text("a file where the folder should be")
    assert "cannot write" in store_verdict(HERE, FAILED)
    assert md.plan(md.ModelSpec.from_config("glm-5"), "fp8", max_tokens=1).cache_format == "fp8_ds_mla"
