"""Each rule against a direct implementation of its definition."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from talweg import EMA, PSWA, SWA, Averager, InputError, Objective, PowerEMA, Window, load_run
from tests.averaging.training import (
    assert_identical,
    compute_reference_statistics,
    create_batchnorm_mlp,
    create_examples,
    create_mlp,
    create_sgd,
    flatten_parameters,
    get_statistics,
    run_training_step,
    split_batches,
)


def get_flat_average(averager):
    with averager.applied() as model:
        return flatten_parameters(model)


def compute_expected_average(rule, history, non_finite_steps):
    """`history[i]` is the weights after step i."""
    first = {SWA: 0, Window: rule.every, EMA: rule.every if getattr(rule, "debias", 1) else 0}
    start = first[type(rule)] if rule.start is None else rule.start
    steps = [
        step for step in range(start, len(history), rule.every) if step not in non_finite_steps
    ]
    samples = [history[step].double() for step in steps]
    if not samples:
        return history[-1].double()
    if not isinstance(rule, EMA):
        return torch.stack(samples[-getattr(rule, "size", len(samples)) :]).mean(0)
    decay = rule.decay**rule.every
    weights = [(1 - decay) * decay**age for age in reversed(range(len(samples)))]
    if not rule.debias:
        weights[0] = decay ** (len(samples) - 1)
    return sum(w * sample for w, sample in zip(weights, samples, strict=True)) / sum(weights)


starts, intervals = st.integers(0, 6), st.integers(1, 3)
rules = st.one_of(
    st.builds(SWA, starts, intervals),
    st.builds(Window, st.integers(1, 4), intervals, start=st.none() | starts),
    st.builds(
        EMA, st.floats(0, 0.999), start=st.none() | starts, every=intervals, debias=st.booleans()
    ),
)


@pytest.mark.filterwarnings("ignore:.*NaN or an infinity")
@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    rule=rules,
    dtype=st.sampled_from([torch.float64, torch.float32, torch.bfloat16, torch.float16]),
    non_finite_steps=st.dictionaries(
        st.integers(1, 11), st.sampled_from([torch.nan, torch.inf, -torch.inf])
    ),
)
def test_average_is_the_rules_mean_of_the_finite_samples(rule, dtype, non_finite_steps):
    model = create_mlp(dtype)
    averager, history = Averager(model, rule), [flatten_parameters(model)]
    for step in range(1, 13):
        for parameter in model.parameters():
            nn.init.normal_(parameter)
        if step in non_finite_steps:
            model[2].bias.data[1] = non_finite_steps[step]
        averager.step()
        history.append(flatten_parameters(model))
        actual = torch.cat([value.flatten() for value in averager.average().values()]).double()
        tolerance = 1e-12 if dtype == torch.float64 else 1e-5
        expected = compute_expected_average(rule, history, non_finite_steps)
        assert_close(actual, expected, rtol=0, atol=tolerance, equal_nan=True)
    assert averager.num_skipped == sum(map(rule.samples_at, non_finite_steps))


@pytest.mark.parametrize("count_start", [True, False])
@pytest.mark.parametrize("restart", [True, False])
@pytest.mark.parametrize("periods", [None, 2])
def test_pswa_matches_reference_implementation(periods, restart, count_start):
    model, reference = create_mlp(), create_mlp()
    optimizer, reference_optimizer = create_sgd(model), create_sgd(reference)
    rule = PSWA(3, 6, 2, periods=periods, restart=restart, count_start=count_start)
    averager = Averager(model, rule, optimizer=optimizer)
    samples, expected = [], None
    for step in range(1, 26):
        run_training_step(model, optimizer, step)
        averager.step()
        run_training_step(reference, reference_optimizer, step)
        is_running = 3 < step <= (15 if periods else 25)
        if (is_running and step % 2 == 1) or (step == 3 and count_start):
            samples.append(flatten_parameters(reference))
            expected = torch.stack(samples).mean(0)
        if is_running and step % 6 == 3:
            if restart:
                nn.utils.vector_to_parameters(expected.clone(), reference.parameters())
                reference_optimizer.state.clear()
            samples = [flatten_parameters(reference)] if count_start else []
        assert_close(flatten_parameters(model), flatten_parameters(reference), rtol=0, atol=1e-13)
        assert_close(
            get_flat_average(averager),
            flatten_parameters(reference) if expected is None else expected,
        )
    assert [period.step for period in averager.periods] == [9, 15, 21][:periods]


def test_restart_refreshes_batchnorm_and_keeps_second_moments():
    model, (x, y) = create_batchnorm_mlp(), create_examples()
    optimizer = torch.optim.Adam(model.parameters())
    averager = Averager(
        model, PSWA(0, 4), optimizer=optimizer, batchnorm_data=split_batches(x, y, 30)
    )
    for step in range(4):
        run_training_step(model, optimizer, step)
        averager.step()
    assert_close(get_statistics(model), compute_reference_statistics(model, x))
    state = optimizer.state[model[-1].weight]
    assert not state["exp_avg"].any() and state["exp_avg_sq"].any()


def test_guard_restarts_only_from_a_better_average_and_logs_losses(tmp_path):
    model = nn.Linear(1, 1, bias=False)
    guard = Objective(model, iter([(torch.ones(1, 1), torch.zeros(1, 1))]), nn.MSELoss())
    model.weight.data.fill_(4)
    averager = Averager(model, PSWA(0, 1), optimizer=create_sgd(model), guard=guard, run=tmp_path)
    weights = []
    for weight in (2, -4, torch.nan):
        model.weight.data.fill_(weight)
        averager.step()
        weights.append(model.weight.item())
    assert weights == [2, -1, -1]
    decisions = [(p.restarted, p.live_loss, p.average_loss) for p in averager.periods]
    assert decisions[:2] == [(False, 4, 9), (True, 16, 1)]
    run = load_run(tmp_path)
    events = [(event.step, event.kind) for event in run.events]
    assert events == [(0, "start"), (1, "period"), (2, "restart"), (3, "restart")]
    assert run.series("average_loss")[1].tolist() == [9, 1, 1]


def test_bfloat16_weights_do_not_stall_an_ema():
    model = nn.Linear(1, 1, bias=False).bfloat16()
    model.weight.data.fill_(1)
    averager = Averager(model, EMA(0.999, debias=False))
    model.weight.data.fill_(2)
    for _ in range(1000):
        averager.step()
    assert averager.average()["weight"].item() == pytest.approx(2 - 0.999**1000, abs=1e-5)
    assert get_flat_average(averager).item() == pytest.approx(1.632, abs=0.004)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_ema_is_independent_of_initial_weights(dtype):
    model = create_mlp(dtype)
    averager = Averager(model, EMA(0.999))
    run_training_step(model, create_sgd(model), 0)
    averager.step()
    assert_identical(get_flat_average(averager), flatten_parameters(model))


def test_half_life_halves_a_samples_weight():
    model = nn.Linear(1, 1, bias=False)
    model.weight.data.fill_(1)
    averager = Averager(model, EMA(half_life=20, every=4, debias=False))
    model.weight.data.fill_(0)
    for _ in range(20):
        averager.step()
    assert get_flat_average(averager).item() == pytest.approx(0.5)


@pytest.mark.filterwarnings("ignore:.*NaN or an infinity")
@pytest.mark.parametrize("every", [1, 2])
@pytest.mark.parametrize("debias", [True, False])
def test_decay_function_matches_the_recursion(debias, every):
    def get_decay(step):
        return min(step / 9, 1)

    model = nn.Linear(1, 1, bias=False).double()
    averager = Averager(model, EMA(get_decay, every=every, debias=debias))
    total, normalizer = (0, 0) if debias else (model.weight.item(), 1)
    for step in range(1, 13):
        model.weight.data.fill_(torch.nan if step == 4 else step**2)
        averager.step()
        if step % every == 0 and step != 4:
            decay = get_decay(step) * (get_decay(step - 1) if every == 2 else 1)
            total, normalizer = (
                decay * total + (1 - decay) * step**2,
                decay * normalizer + 1 - decay,
            )
    assert averager.average()["weight"].item() == pytest.approx(total / normalizer, rel=1e-12)


@pytest.mark.parametrize("relative_std", [0.02, 0.1, 0.25])
def test_power_ema_profile_has_the_requested_standard_deviation(relative_std):
    model, step_count = nn.Linear(2, 1, bias=False).double(), 500
    averager = Averager(model, PowerEMA(relative_std))
    for step in range(1, step_count + 1):
        time = (step - 0.5) / step_count
        model.weight.data.copy_(torch.tensor([time, time**2], dtype=torch.float64))
        averager.step()
    mean, mean_square = averager.average()["weight"][0].tolist()
    assert (mean_square - mean**2) ** 0.5 == pytest.approx(relative_std, rel=2e-3)


@pytest.mark.parametrize("decay", [0.9, 0.99999, 1 - 1e-9])
def test_debiasing_is_accurate_on_devices_without_float64(decay):
    counts = torch.tensor([1, 2, 1000], dtype=torch.float32)
    expected = [1 / sum(decay**age for age in range(int(count))) for count in counts]
    assert_close(EMA(decay).compute_weight(counts, 0), torch.tensor(expected), rtol=1e-6, atol=0)


def test_fractions_become_steps():
    assert SWA(0.75, 10).in_steps(1000) == SWA(750, 10)
    assert PSWA(0.5, 0.125, 10).in_steps(1000) == PSWA(500, 120, 10)
    assert repr(SWA(750.0, np.int64(10))) == repr(SWA(750, 10))
    with pytest.raises(InputError, match="length is not known"):
        Averager(create_mlp(), SWA(0.75))


@pytest.mark.parametrize(
    ("create_rule", "cause"),
    [
        (lambda: SWA(-1), "start"),
        (lambda: SWA(0, 0), "every"),
        (lambda: SWA(2.5), "start"),
        (lambda: SWA(float("nan")), "start"),
        (lambda: SWA("10"), "start"),
        (lambda: SWA(None), "start"),
        (lambda: PSWA(0, 5, 10), "exceeds"),
        (lambda: PSWA(0, 5, periods=0), "periods"),
        (lambda: EMA(1.0), "decay"),
        (lambda: EMA(0.9, half_life=3), "one of"),
        (lambda: EMA(half_life=0), "half_life"),
        (lambda: Window(0), "size"),
        (lambda: PowerEMA(0.3), "relative_std"),
        (lambda: PowerEMA((0.1, 0.1)), "distinct"),
        (lambda: Averager(create_mlp(), EMA(lambda step: 1.5)).step(), r"decay\(1\)"),
    ],
)
def test_invalid_rule_is_rejected(create_rule, cause):
    with pytest.raises(InputError, match=cause):
        create_rule()
