import pytest
import torch

from talweg import PSWA, SWA, InputError
from talweg.averaging import BackboneLR, CyclicalLR, HighConstantLR


def create_optimizer():
    groups = [{"params": [torch.zeros(1)], "lr": rate} for rate in (0.05, 0.005)]
    return torch.optim.SGD(groups)


def collect_rates(optimizer, schedulers, steps):
    """Return the first group's learning rate at each step."""
    rates = []
    for _ in range(steps):
        first, second = (group["lr"] for group in optimizer.param_groups)
        assert second == pytest.approx(first / 10)
        rates.append(first)
        optimizer.step()
        for scheduler in schedulers:
            scheduler.step()
    return rates


@pytest.mark.parametrize("rule", [SWA(3, 4), PSWA(3, 8, 4)], ids=str)
def test_samples_fall_on_the_minimum_of_the_papers_cycle(rule):
    optimizer = create_optimizer()
    rates = collect_rates(optimizer, [CyclicalLR(optimizer, rule, high=0.5, low=0.1)], 15)
    assert rates == pytest.approx([0.05] * 3 + [0.4, 0.3, 0.2, 0.1] * 3)
    assert [rates[step - 1] for step in range(4, 16) if rule.samples_at(step)] == [0.1] * 3


def test_backbone_is_constant_then_decays_to_one_percent():
    optimizer = create_optimizer()
    rates = collect_rates(optimizer, [BackboneLR(optimizer, 160)], 160)
    assert rates[:81] == [0.05] * 81
    assert rates[112] == pytest.approx((0.05 + 0.0005) / 2)
    assert rates[144:] == pytest.approx([0.0005] * 16)


def test_high_constant_rate_overrides_backbone():
    optimizer = create_optimizer()
    schedulers = [BackboneLR(optimizer, 4, hold=0, until=1), HighConstantLR(optimizer, SWA(3), 0.2)]
    expected = [0.05, 0.037625, 0.02525, 0.2, 0.2]
    assert collect_rates(optimizer, schedulers, 5) == pytest.approx(expected)


@pytest.mark.parametrize(
    "create_scheduler", [lambda o: BackboneLR(o, 12), lambda o: CyclicalLR(o, SWA(2, 3), 0.5, 0.1)]
)
def test_schedule_resumes(create_scheduler, tmp_path):
    first, second = create_optimizer(), create_optimizer()
    scheduler, resumed = create_scheduler(first), create_scheduler(second)
    collect_rates(first, [scheduler], 7)
    torch.save([first.state_dict(), scheduler.state_dict()], tmp_path / "state.pt")
    saved = torch.load(tmp_path / "state.pt", weights_only=True)
    second.load_state_dict(saved[0])
    resumed.load_state_dict(saved[1])
    assert collect_rates(second, [resumed], 6) == collect_rates(first, [scheduler], 6)


def test_cycles_that_would_miss_the_samples_are_rejected():
    with pytest.raises(InputError, match="whole number of cycles"):
        CyclicalLR(create_optimizer(), PSWA(0, 10, 4), 0.5, 0.1)
    with pytest.raises(InputError, match="high ≥ low"):
        CyclicalLR(create_optimizer(), SWA(0, 4), 0.1, 0.5)
