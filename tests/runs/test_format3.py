"""What format 3 added: averaged and best weights."""

import json
from pathlib import Path

import pytest
import torch

from tests.runs.test_stored import outputs

FORMAT_3 = Path(__file__).parent / "format3"


@pytest.mark.parametrize("name", ["continued/ema.pt", "continued/best.pt"])
def test_the_other_weights_give_their_outputs(name):
    expected = json.loads((FORMAT_3 / "outputs.json").read_text())[name]
    torch.testing.assert_close(outputs(FORMAT_3 / name), torch.tensor(expected), atol=1e-4, rtol=0)
