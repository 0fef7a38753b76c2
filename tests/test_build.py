"""What setup.py makes of a CUDA toolkit and a list of architectures."""

import runpy
from pathlib import Path

import pytest

setuptools = pytest.importorskip("setuptools")


@pytest.fixture
def toolkit(tmp_path, monkeypatch):
    """Finds an nvcc that only tells its version."""
    monkeypatch.setattr(setuptools, "setup", lambda **_: None)
    cuda = runpy.run_path(str(Path(__file__).parents[1] / "setup.py"))["Cuda"]

    def find(version="13.0", architectures=""):
        nvcc = tmp_path / "bin" / "nvcc"
        nvcc.parent.mkdir()
        nvcc.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {version}, V1'\n")
        nvcc.chmod(0o755)
        monkeypatch.setenv("CUDA_HOME", str(tmp_path))
        monkeypatch.setenv("APPROX_LINEAR_CUDA", "1")
        monkeypatch.setenv("APPROX_LINEAR_CUDA_ARCHS", architectures)
        return cuda.find()

    return find


@pytest.mark.parametrize(
    ("listed", "codes"),
    [
        ("", ["sm_75", "sm_80", "compute_80", "sm_90a"]),
        ("7.5;8.6+PTX", ["sm_75", "sm_86", "compute_86"]),
    ],
)
def test_a_t4_gets_its_code(toolkit, listed, codes):
    assert [code for _, code in toolkit(architectures=listed).targets()] == codes


def test_an_older_card_is_refused(toolkit):
    with pytest.raises(setuptools.errors.SetupError, match="'70'; list architectures of 75"):
        toolkit(architectures="70").targets()


@pytest.mark.parametrize(
    ("version", "listed", "warns"), [("12.0", "", True), ("12.0", "80", False), ("12.1", "", False)]
)
def test_cuda_12_0_is_said_to_serialise_wgmma(toolkit, caplog, version, listed, warns):
    toolkit(version, listed).warn_if_slow()
    assert ("serialises wgmma" in caplog.text) == warns
