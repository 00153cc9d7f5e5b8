import pytest
import torch
from lowered import calls

from normopt.formats import resizing


@pytest.mark.parametrize("name", sorted(str(target).removeprefix("aten.") for target in resizing.RESIZERS))
def test_taps_give_torchs_values_and_keep_a_nan_local(name):
    for call in calls([name], 4):
        call.args[0].view(-1)[3] = torch.nan
        actual, expected = resizing.resized(call.target(), *call.args), call.target()(*call.args)
        finite = expected.isfinite()
        torch.testing.assert_close(actual[finite], expected[finite], rtol=1e-5, atol=1e-5)
