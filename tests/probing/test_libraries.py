"""The library probe, on packages written here. tests/contract/ has the real ones."""

import sys
import types

import pytest
import torch

from mla_dispatch.matrix.names import BACKENDS
from mla_dispatch.probing import signatures
from mla_dispatch.probing.environment import READ_FROM_SOURCE
from mla_dispatch.probing.libraries import probe_libraries

PACKAGES = ("deep_gemm", "flash_mla", "flashinfer", "vllm")
DEEP_GEMM = """
def fp8_paged_mqa_logits(q, kv_cache, weights, context_lens, block_table, schedule_meta, max_context_len): ...
def get_paged_mqa_logits_metadata(context_lens, block_kv, num_sms): ...
"""
NO_CUDA = 'raise OSError("libcudart.so.13: cannot open shared object file: No such file or directory")'
MISMATCH = 'raise RuntimeError("no match. Set FLASHINFER_DISABLE_VERSION_CHECK=1 to bypass this check.")'


class Site:
    def __init__(self, root):
        self.root = root

    def write(self, path, text=""):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(text)

    def install(self, name, version):
        self.write(f"{name.replace('-', '_')}-{version}.dist-info/METADATA", f"Name: {name}\nVersion: {version}\n")


@pytest.fixture
def site(tmp_path, monkeypatch):
    """The only place on the path where a vendor's package can be found."""

    def vendor_modules():
        return [name for name in sys.modules if name.partition(".")[0] in PACKAGES]

    for name in vendor_modules():
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    yield Site(tmp_path)
    for name in vendor_modules():
        del sys.modules[name]


def probe(backend):
    sys.path_importer_cache.clear()
    return probe_libraries(frozenset(BACKENDS) - {backend})


def test_a_leftover_folder_is_absent(site):
    site.write("deep_gemm/__pycache__/old.pyc")
    assert [library.status for library in probe("deepgemm")] == ["absent"]


def test_a_skipped_backend_is_not_imported(site):
    site.write("deep_gemm/__init__.py", DEEP_GEMM)
    assert probe_libraries(frozenset(BACKENDS)) == ()
    assert "deep_gemm" not in sys.modules


def test_a_fork_is_named_and_its_headers_say_which_gpus_it_serves(site, capsys):
    site.write("deep_gemm/__init__.py", f"print('hello')\n{DEEP_GEMM}")
    site.write("deep_gemm/VERSION", "2.5.0\n")
    site.install("deep-gemm", "1.0.0")
    site.install("some-deepgemm", "2.5.0")
    for sm in (90, 120):
        site.write(f"deep_gemm/include/deep_gemm/impls/sm{sm}_fp8_paged_mqa_logits.cuh")
    (library,) = probe("deepgemm")
    assert (library.status, library.distribution, library.version) == ("ok", "some-deepgemm", "2.5.0")
    assert {name for name in library.features if name.endswith("mqa")} == {"sm90_fp8_paged_mqa", "sm120_fp8_paged_mqa"}
    assert library.symbols["get_paged_mqa_logits_metadata"] == ("context_lens", "block_kv", "num_sms")
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("source", "status", "error"),
    [
        ("def gemm(): ...", "unsupported", "no paged MQA"),
        ("raise ImportError('undefined symbol: _ZN3c10')", "broken", "ImportError: undefined symbol: _ZN3c10"),
        ("import a_missing_dependency", "broken", "No module named 'a_missing_dependency'"),
        ("raise SystemExit(3)", "broken", "SystemExit: 3"),
        ("def (", "broken", "SyntaxError"),
        ("raise RuntimeError('outer') from OSError('inner')", "broken", "RuntimeError: outer (OSError: inner)"),
        ("assert 0, 'Building _C module'", "broken", "would start the build"),
        (f"{NO_CUDA}\n{DEEP_GEMM}", "broken", "libcudart.so.13"),
    ],
)
def test_a_failure_keeps_its_cause(site, source, status, error):
    site.write("deep_gemm/__init__.py", source)
    (library,) = probe("deepgemm")
    assert library.status == status
    assert error in library.error


def test_a_failed_import_is_not_run_again(site):
    site.write("deep_gemm/__init__.py", f"open({str(site.root / 'runs')!r}, 'a').write('x')\nraise OSError('once')")
    assert probe("deepgemm") == probe("deepgemm")
    assert (site.root / "runs").read_text() == "x"


@pytest.mark.parametrize(("gpus", "status"), [(0, "ok"), (1, "broken")])
def test_a_build_that_lacks_cuda_is_read_from_source_only_without_a_gpu(site, monkeypatch, gpus, status):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    site.write("deep_gemm/__init__.py", f"{NO_CUDA}\n{DEEP_GEMM}")
    site.write("deep_gemm/_C.so")
    (library,) = probe("deepgemm")
    assert (library.status, READ_FROM_SOURCE in library.features) == (status, not gpus)


def test_vllms_copy_is_found_beside_a_broken_one_without_importing_vllm(site):
    site.write("deep_gemm/__init__.py", "raise ImportError('undefined symbol')")
    site.write("vllm/__init__.py")
    site.write("vllm/third_party/deep_gemm/__init__.py", DEEP_GEMM)
    site.write("vllm/third_party/deep_gemm/_C.so")
    assert [library.status for library in probe("deepgemm")] == ["broken", "ok"]
    assert "vllm" not in sys.modules


def test_a_module_made_in_memory_is_probed(site):
    sys.modules["deep_gemm"] = module = types.ModuleType("deep_gemm")
    exec(f"__version__ = '9.1'\n{DEEP_GEMM}", vars(module))
    assert [(library.status, library.version) for library in probe("deepgemm")] == [("ok", "9.1")]


def test_a_submodule_that_its_package_does_not_import_is_probed(site):
    site.write("flashinfer/__init__.py")
    site.write("flashinfer/mla.py", "def trtllm_batch_decode_with_kv_cache_mla(query, *, kv_scale_format): ...")
    assert list(probe("flashinfer")[0].symbols.values()) == [("query", "kv_scale_format")]


def test_pybind_parameters_are_read_from_the_docstring():
    class Pybind:
        __doc__ = "f(q: tuple[torch.Tensor, torch.Tensor | None], clean_logits: bool = False) -> torch.Tensor\n"
        __signature__ = 0  # makes inspect.signature raise, as it does for pybind

        def __call__(self): ...

    assert signatures.from_module(types.SimpleNamespace(f=Pybind()), ["f", "g"]) == {"f": ("q", "clean_logits")}


@pytest.mark.parametrize(
    ("extra", "metadata", "legacy", "features"),
    [
        ("", "*args", None, ("FlashMLASchedMeta", "v3.2_kernels")),
        ("", "cache_seqlens", None, ("v3.2_kernels",)),
        ("enable_batch_invariant", "*args", None, ("FlashMLASchedMeta",)),
        ("enable_batch_invariant, use_legacy", "*args", False, ("FlashMLASchedMeta",)),
        ("enable_batch_invariant, use_legacy", "*args", True, ("FlashMLASchedMeta", "v3.2_kernels")),
    ],
)
def test_an_importable_flashmla_may_lack_what_we_call(site, extra, metadata, legacy, features):
    source = f"""
def flash_mla_with_kvcache(q, indices, {extra}): ...
def get_mla_metadata({metadata}): ...
def has_legacy(): return {legacy}
"""
    site.write("flash_mla/__init__.py", source)
    assert probe("flashmla")[0].features == features


@pytest.mark.parametrize(
    ("version", "companions", "fix"),
    [
        ("0.6.12", {"cubin": "0.6.13"}, "pip install flashinfer-cubin==0.6.12"),
        ("0.6.16", {"cubin": "0.6.13", "jit-cache": "0.6.16+cu130"}, "pip uninstall -y flashinfer-cubin"),
        ("0.6.16", {"jit-cache": "0.6.15+cu130"}, "pip uninstall -y flashinfer-jit-cache"),
        ("0.6.16", {"jit-cache": "0.6.16+cu130"}, None),
    ],
)
def test_a_flashinfer_companion_of_another_release_gets_a_fix_that_works(site, version, companions, fix):
    site.write("flashinfer/__init__.py", MISMATCH)
    site.install("flashinfer-python", version)
    for name, found in companions.items():
        site.install(f"flashinfer-{name}", found)
    (library,) = probe("flashinfer")
    assert (library.status, library.fix) == ("broken", fix)
    assert "bypass" not in library.error
    assert fix is None or f"{version} does not match flashinfer-" in library.error
