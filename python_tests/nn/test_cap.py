import pytest
import torch

from mbaops.errors import InputError
from mbaops.nn.cap import CAPConcat, CAPSchedule


def test_scales_start_at_one_and_sum_to_the_branch_count():
    caps = CAPConcat(3)
    branches = [torch.randn(2, width, 3, 4) for width in (1, 5, 2)]
    torch.testing.assert_close(caps(branches), torch.cat(branches, 1))
    torch.nn.init.normal_(caps.weights)
    assert caps.scales().sum().item() == pytest.approx(3)
    torch.testing.assert_close(caps(branches)[:, 1:6], caps.scales()[1] * branches[1])


@pytest.mark.parametrize(
    ("strategy", "resets"),
    [("never", []), ("every_epoch", list(range(1, 18))), ("powers_of_two", [2, 4, 8, 16])],
)
def test_a_schedule_made_anew_each_epoch_resets_on_time(strategy, resets):
    model = torch.nn.Sequential(CAPConcat(4))
    found = []
    for epoch in range(1, 18):
        torch.nn.init.normal_(model[0].weights)
        reported = CAPSchedule(model, strategy).start_epoch(epoch)
        assert reported == bool((model[0].weights == 1).all())
        found += [epoch] * reported
    assert found == resets


def test_bad_arguments_are_named():
    with pytest.raises(InputError, match="choose from never, every_epoch, powers_of_two"):
        CAPSchedule(CAPConcat(2), "weekly")
    with pytest.raises(InputError, match="epochs count from 1"):
        CAPSchedule(CAPConcat(2)).start_epoch(0)
