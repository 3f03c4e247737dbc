"""The probe, on the real packages."""

import pytest
import torch

from mla_dispatch import Environment
from mla_dispatch.matrix.names import VENDORS
from tests.contract.releases import LIBRARY_SETS, RECORDS, probe_beside, site_of
from tests.contract.releases import VENDORS as FOLDER


def vendors_in(environment):
    return [library for library in environment.libraries if library.backend in VENDORS]


@pytest.mark.skipif(torch.version.cuda is not None, reason="what loads depends on the CUDA build of torch")
@pytest.mark.parametrize("name", [name for name, releases in LIBRARY_SETS.items() if releases])
def test_the_records_are_what_the_probe_finds(name):
    found = vendors_in(probe_beside([site_of(release) for release in LIBRARY_SETS[name]]))
    recorded = vendors_in(Environment.from_json((RECORDS / f"{name}.json").read_text()))
    assert found == recorded, "run python tools/record_environments.py"
    assert not list((FOLDER / "home").rglob("build.ninja")), "a JIT build was started"


def test_flashinfer_beside_cubins_of_another_release_is_broken(tmp_path):
    site = site_of("flashinfer-python-0.6.14")
    (tmp_path / "flashinfer_cubin.py").write_text('__version__ = "0.6.13"')
    (tmp_path / "flashinfer_cubin-0.6.13.dist-info").mkdir()
    (tmp_path / "flashinfer_cubin-0.6.13.dist-info/METADATA").write_text("Name: flashinfer-cubin\nVersion: 0.6.13")
    (library,) = probe_beside([site, tmp_path]).copies("flashinfer")
    assert library.status == "broken"
    assert library.error.startswith("flashinfer-python 0.6.14 does not match flashinfer-cubin 0.6.13 (RuntimeError")
    assert "VERSION_CHECK" not in library.error
    assert library.fix == "pip uninstall -y flashinfer-cubin"
