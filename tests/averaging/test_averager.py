"""Swapping, saving, resuming, and models that are modified after the Averager is created."""

import copy
import io

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from talweg import (
    EMA,
    PSWA,
    SWA,
    Averager,
    InputError,
    Objective,
    PowerEMA,
    TalwegError,
    Window,
    load_run,
)
from talweg.averaging import kernels
from talweg.averaging.tensors import MAX_CONCATENATED_NUMEL
from tests.averaging.training import (
    assert_identical,
    clone_state,
    create_batchnorm_mlp,
    create_examples,
    create_mlp,
    create_sgd,
    flatten_parameters,
    get_averaged_state,
    run_training_step,
    split_batches,
)

RULES = [
    SWA(2, 2),
    EMA(0.9),
    Window(3),
    PSWA(2, 4, 2),
    PSWA(1, 4, restart=False),
    "guarded",
    PowerEMA(),
    EMA(lambda step: step / (step + 3)),
]


def create_run(rule):
    model = create_batchnorm_mlp(depth=2, dtype=torch.float32)
    optimizer, data, guard = (
        create_sgd(model),
        split_batches(*create_examples(dtype=torch.float32), 40),
        None,
    )
    if rule == "guarded":
        rule, guard = PSWA(0, 3, count_start=False), Objective(model, data, nn.CrossEntropyLoss())
    averager = Averager(model, rule, optimizer=optimizer, batchnorm_data=data, guard=guard)
    return model, optimizer, averager


def train_until(model, optimizer, averager, last_step):
    for step in range(averager.steps, last_step):
        run_training_step(model, optimizer, step)
        averager.step()


def save_and_load(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("rule", RULES, ids=str)
@pytest.mark.parametrize(
    ("checkpoint_step", "applied", "order"),
    [(1, False, 1), (5, False, 1), (6, True, 1), (7, True, -1)],
)
def test_resumed_run_equals_uninterrupted_run(rule, checkpoint_step, applied, order):
    uninterrupted, interrupted, resumed = create_run(rule), create_run(rule), create_run(rule)
    train_until(*uninterrupted, 11)
    train_until(*interrupted, checkpoint_step)
    if applied:
        interrupted[2].apply()
    saved = save_and_load([part.state_dict() for part in interrupted])
    for part, state in list(zip(resumed, saved, strict=True))[::order]:
        part.load_state_dict(state)
    assert_identical(get_averaged_state(resumed[2]), get_averaged_state(interrupted[2]))
    train_until(*resumed, 11)
    assert_identical(clone_state(resumed[0]), clone_state(uninterrupted[0]))
    assert_identical(get_averaged_state(resumed[2]), get_averaged_state(uninterrupted[2]))
    assert resumed[2].periods == uninterrupted[2].periods


def test_state_is_a_copy_and_incompatible_state_is_rejected():
    model = create_mlp()
    averager = Averager(model, SWA())
    state = averager.state_dict()
    expected = copy.deepcopy(state["means"])
    train_until(model, create_sgd(model), averager, 2)
    assert_identical(state["means"], expected)
    before = averager.average()
    wider = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3))
    for incompatible, cause in [
        (model.state_dict(), "version"),
        (Averager(model, EMA(0.9)).state_dict(), "saved under EMA"),
        (Averager(wider, SWA()).state_dict(), r"'0.weight' as \(7, 5\)"),
        (Averager(model[:1], SWA()).state_dict(), "lacks '2.weight'"),
        (Averager(model[0], SWA()).state_dict(), "which the model lacks"),
    ]:
        with pytest.raises(InputError, match=cause):
            averager.load_state_dict(incompatible)
    assert_identical(averager.average(), before)


def test_before_its_first_sample_the_average_is_the_live_model():
    model, _, averager = parts = create_run(SWA(10))
    train_until(*parts, 3)
    assert_identical(get_averaged_state(averager), clone_state(model))


def test_model_is_restored_exactly_after_an_exception():
    model, _, averager = parts = create_run(EMA(0.9))
    train_until(*parts, 3)
    before, addresses = clone_state(model), [p.data_ptr() for p in model.parameters()]
    with pytest.raises(TalwegError, match="holds the average"), averager.applied():
        inside = clone_state(model)
        with averager.applied():
            pass
        assert_identical(clone_state(model), inside)
        model(torch.randn(8, 5))
        averager.step()
    assert_identical(clone_state(model), before)
    assert addresses == [p.data_ptr() for p in model.parameters()]


def test_enclosing_autocast_sees_the_average():
    model, x = create_mlp(torch.float32), torch.randn(4, 5)
    averager = Averager(model, SWA(0, 10))
    with torch.autocast("cpu"):
        expected = model(x)
    run_training_step(model, create_sgd(model), 0)
    with torch.autocast("cpu"):
        model(x)
        with averager.applied():
            assert_identical(model(x), expected)


class MixedTensors(nn.Module):
    def __init__(self):
        super().__init__()
        self.large = nn.Parameter(torch.zeros(2 * MAX_CONCATENATED_NUMEL))
        self.float16_weight = nn.Parameter(torch.zeros(2**22 + 5, dtype=torch.float16))
        self.strided = nn.Parameter(torch.zeros(2, 3, 4, 5).to(memory_format=torch.channels_last))
        self.phase = nn.Parameter(torch.zeros(3, dtype=torch.complex64))
        self.empty, self.scalar = nn.Parameter(torch.zeros(0)), nn.Parameter(torch.zeros(()))
        self.register_buffer("codes", torch.zeros(3))
        self.register_buffer("counter", torch.tensor(0))
        self.register_buffer("flags", torch.zeros(9, dtype=torch.bool))
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))


@pytest.mark.parametrize("rule", [SWA(1), Window(5)], ids=str)
@pytest.mark.parametrize("device", [None, "cpu"])
def test_floats_are_averaged_and_other_buffers_come_from_the_newest_finite_sample(rule, device):
    model, history = MixedTensors(), []
    averager = Averager(model, rule, device=device)
    for step in range(3):
        for value in (*model.parameters(), model.codes):
            value.data.copy_(torch.rand_like(value) * 1000)
        model.counter, model.flags = torch.tensor(2**60 + step), torch.rand(9) > 0.5
        model.large.data[-1] = torch.nan if step == 2 else step
        averager.step()
        history.append(clone_state(model))
    with pytest.warns(UserWarning, match="1 of the samples"):
        actual = get_averaged_state(averager)
    for name, value in history[1].items():
        is_copied = name in ("counter", "flags", "mask")
        assert_close(actual[name], value if is_copied else (history[0][name] + value) / 2)


def test_sparse_and_broadcast_buffers_are_not_tracked():
    model = create_mlp()
    model.register_buffer("adjacency", torch.eye(3).to_sparse())
    model.register_buffer("positions", torch.arange(4).expand(2, 4))
    averager = Averager(model, SWA())
    averager.step()
    assert averager.average().keys() == dict(model.named_parameters()).keys()


def reassign_data(model):
    nn.utils.vector_to_parameters(flatten_parameters(model), model.parameters())


def replace_layer(model):
    model[2] = copy.deepcopy(model[2])


def compile_layer(model):
    model[0] = torch.compile(model[0], backend="eager")


@pytest.mark.parametrize("rule", [SWA(), Window(2, start=0)], ids=str)
@pytest.mark.parametrize(
    "change",
    [
        reassign_data,
        replace_layer,
        compile_layer,
        nn.Module.double,
        lambda model: model.load_state_dict(clone_state(model), assign=True),
    ],
)
def test_average_follows_tensors_that_move(change, rule):
    model = create_mlp(torch.float32)
    averager, first = Averager(model, rule), flatten_parameters(model)
    change(model)
    for parameter in model.parameters():
        parameter.data += 2
    with torch.inference_mode():
        get_averaged_state(averager)
    averager.step()
    with averager.applied():
        assert_close(flatten_parameters(model).float(), first + 1)


def test_frozen_parameters_are_not_tracked_until_unfrozen():
    model = create_mlp()
    model[0].requires_grad_(False)
    averager, history = Averager(model, SWA(0, 2)), [flatten_parameters(model)]
    assert list(averager.average()) == ["2.weight", "2.bias"]
    for step in range(1, 5):
        run_training_step(model, create_sgd(model), step)
        model[0].requires_grad_(step >= 3)
        averager.step()
        history.append(flatten_parameters(model))
    with averager.applied():
        assert_close(flatten_parameters(model), torch.stack(history[::2]).mean(0))


def test_unsupported_models_are_rejected():
    with pytest.raises(InputError, match="no trainable"):
        Averager(create_mlp().requires_grad_(False), SWA())
    with pytest.raises(InputError, match="no values yet"):
        Averager(nn.LazyLinear(3), SWA())
    model = create_mlp()
    averager = Averager(model, SWA())
    model[2] = nn.Linear(7, 10)
    with pytest.raises(InputError, match=r"'2.weight' as \(10, 7\)"):
        averager.step()


def create_tied_model():
    model = nn.Sequential(nn.Embedding(6, 4), nn.Linear(4, 6, bias=False))
    model[1].weight = model[0].weight
    return model


def test_saved_average_of_a_wrapped_and_tied_model_loads_into_unwrapped_model(tmp_path):
    model, plain = create_tied_model(), create_tied_model()
    compile_layer(model)
    averager, first = (
        Averager(torch.compile(nn.DataParallel(model)), SWA()),
        flatten_parameters(model),
    )
    model[1].weight.data += 2
    averager.step()
    averager.save(tmp_path / "model.safetensors")
    plain.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert_close(flatten_parameters(plain), first + 1)
    assert list(averager.average()) == ["0.weight"]
    Averager(plain, SWA()).load_state_dict(averager.state_dict())


@pytest.mark.parametrize("rule", [SWA(), EMA(0.9), Window(2), PSWA(0, 9, restart=False)], ids=str)
def test_sample_reads_no_value_back_to_the_host(rule, tmp_path):
    class RecordOperators(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            operators.add(function.overloadpacket.__name__)
            return function(*args, **(kwargs or {}))

    averager, operators = Averager(MixedTensors(), rule, run=tmp_path), set()
    with RecordOperators():
        averager.step()
    assert "sum" in operators
    assert not operators & {"_local_scalar_dense", "is_nonzero", "item", "equal", "nonzero"}


def test_several_averagers_share_one_run_log_through_a_resume(tmp_path):
    def create_averagers():
        options = [(SWA(), {}), (EMA(0.5), {}), (EMA(0.9), {"name": "slow"})]
        return [Averager(model, rule, run=tmp_path, **extra) for rule, extra in options]

    model = create_mlp()
    optimizer, held_out = (
        create_sgd(model),
        Objective(model, [create_examples()], nn.CrossEntropyLoss()),
    )
    averagers, expected = create_averagers(), []
    for step in range(4):
        if step == 2:
            states, averagers = [item.state_dict() for item in averagers], create_averagers()
            for averager, state in zip(averagers, states, strict=True):
                averager.load_state_dict(state)
        run_training_step(model, optimizer, step)
        for averager in averagers:
            averager.step()
        expected.append([averager.compare(held_out)[1] for averager in averagers])
    run, suffixes = load_run(tmp_path), ["", "/EMA(decay=0.5)", "/slow"]
    assert list(run.facts) == [f"averager{suffix}" for suffix in suffixes]
    columns = [run[f"average_loss{suffix}"].tolist() for suffix in suffixes]
    assert [list(row) for row in zip(*columns, strict=True)] == expected
    assert [event.details.get("name") for event in run.events] == [None, "EMA(decay=0.5)", "slow"]


def test_rule_can_be_replaced_before_its_first_sample():
    model = create_mlp()
    replaced, expected = Averager(model, EMA(0.9, every=9)), Averager(model, EMA(0.9, every=2))
    replaced.rule = expected.rule
    for step in range(6):
        run_training_step(model, create_sgd(model), step)
        replaced.step(), expected.step()
    assert_identical(replaced.average(), expected.average())


def test_parameter_that_becomes_strided_is_averaged_by_its_values():
    model = nn.ParameterList([torch.zeros(5000)])
    averager = Averager(model, SWA())
    model[0].data = torch.arange(10_000.0)[::2]
    averager.step()
    assert_close(averager.average()["0"], torch.arange(5000.0))


def test_half_precision_sample_is_cast_in_batches_that_split_and_join_tensors(monkeypatch):
    monkeypatch.setattr(kernels, "_CPU_BATCH_SIZE", 10_000)
    model = nn.ParameterList(torch.zeros(size) for size in (25_001, 4999, 0, 5000, 3)).bfloat16()
    averager, samples = Averager(model, SWA(1)), []
    for _ in range(3):
        samples.append({name: x.normal_().float() for name, x in model.state_dict().items()})
        averager.step()
    expected = {name: sum(sample[name] for sample in samples) / 3 for name in samples[0]}
    assert_close(averager.average(), expected)
