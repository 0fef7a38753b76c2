"""With no new option given, the results are those of release 0.1."""

import pytest
import torch
from release import DATA
from release.results import CLOSE, EXACT
from safetensors.torch import load_file

STORED = load_file(DATA / "results.safetensors")


def test_every_stored_result_has_its_case():
    assert STORED.keys() == EXACT.keys() | CLOSE.keys()


@pytest.mark.parametrize("name", EXACT)
def test_integer_results_are_the_same_to_the_bit(name, device):
    torch.testing.assert_close(EXACT[name](device).cpu(), STORED[name], rtol=0, atol=0)


@pytest.mark.parametrize("name", CLOSE)
def test_float_results_differ_only_by_rounding(name, device):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        found = CLOSE[name](device)
    torch.testing.assert_close(found.cpu(), STORED[name], rtol=1e-5, atol=1e-5)
