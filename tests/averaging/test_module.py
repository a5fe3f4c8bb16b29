"""`averager.module`, against `applied()`."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from talweg import EMA, PSWA, SWA, Averager, PowerEMA, Window
from talweg.errors import InputError
from tests.averaging.test_averager import MixedTensors, create_tied_model
from tests.averaging.training import (
    assert_identical,
    clone_state,
    create_batchnorm_mlp,
    create_examples,
    create_mlp,
    create_sgd,
    get_averaged_state,
    run_training_step,
)

RULES = [EMA(0.9), SWA(3, 2), Window(3), PowerEMA(), PSWA(1, 3), PSWA(1, 3, restart=False)]


def train_steps(model, averager, step_count):
    for _ in range(step_count):
        run_training_step(model, create_sgd(model), averager.steps)
        averager.step()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rule", RULES, ids=str)
def test_module_equals_the_applied_average_at_every_step(rule, dtype):
    model = create_mlp(dtype)
    averager = Averager(model, rule)
    teacher = averager.module
    for _ in range(9):
        assert_identical(clone_state(teacher), get_averaged_state(averager))
        train_steps(model, averager, 1)
    assert averager.module is teacher and not teacher.training
    assert not teacher(create_examples(4, dtype)[0]).requires_grad


@pytest.mark.parametrize("rule", [EMA(0.9), SWA(2)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_teacher_calls_between_forward_and_backward_do_not_invalidate_the_graph(rule, dtype):
    model, inputs = create_mlp(dtype), create_examples(4, dtype)[0].requires_grad_()
    averager = Averager(model, rule)
    assert averager.module
    model[0].weight.data += 1
    assert_identical(averager.module(inputs), model(inputs))
    for _ in range(3):
        (model(inputs) - averager.module(inputs) - averager.module(inputs)).sum().backward()
        create_sgd(model).step()
        averager.step()
    assert all(parameter.grad is None for parameter in averager.module.parameters())


def test_module_adds_no_copy_of_large_or_frozen_parameters():
    model = nn.Sequential(nn.Linear(100, 100), nn.Linear(100, 100).requires_grad_(False))
    averager = Averager(model, SWA())
    teacher = averager.module
    assert teacher[1].weight.data_ptr() == model[1].weight.data_ptr()
    teacher[0].weight.fill_(3)
    assert (averager.average()["0.weight"] == 3).all() and not (model[0].weight == 3).any()


def test_module_follows_resumes_casts_and_structural_changes():
    model = create_mlp(torch.float32)
    model[0].requires_grad_(False)
    source = Averager(model, EMA(0.9))
    train_steps(model, source, 3)
    averager = Averager(model, EMA(0.9))
    teacher = averager.module
    averager.load_state_dict(source.state_dict())
    assert_identical(clone_state(teacher), get_averaged_state(source))
    model.double()
    output = teacher(create_examples()[0])
    with averager.applied():
        assert_identical(output, model(create_examples()[0]))
    model.requires_grad_(True)
    train_steps(model, averager, 2)
    assert_identical(clone_state(teacher), get_averaged_state(averager))
    model[2] = nn.Sequential(model[2], nn.Linear(3, 3).double())
    train_steps(model, averager, 2)
    assert_identical(clone_state(teacher), get_averaged_state(averager))
    teacher.half()
    train_steps(model, averager, 2)
    assert_identical(teacher[0].weight, get_averaged_state(averager)["0.weight"].half())


@pytest.mark.parametrize("create_model", [MixedTensors, create_tied_model, lambda: nn.LSTM(4, 4)])
def test_module_supports_every_kind_of_tensor(create_model):
    model = create_model()
    averager = Averager(model, SWA())
    teacher = averager.module
    for parameter in model.parameters():
        parameter.data += torch.rand_like(parameter)
    averager.step()
    assert_identical(clone_state(teacher), get_averaged_state(averager))
    assert [p.stride() for p in teacher.parameters()] == [p.stride() for p in model.parameters()]


def test_batchnorm_buffers_hold_averaged_statistics_and_do_not_change_the_average():
    model = create_batchnorm_mlp(depth=1)
    averager, plain = (
        Averager(model, SWA(1), batchnorm_data=[create_examples()]) for _ in range(2)
    )
    running_means = []
    model.teacher = averager.module.train()
    model.forward = lambda inputs: nn.Sequential(*list(model)[:-1])(inputs)
    for _ in range(3):
        model.teacher(10 * create_examples()[0])
        train_steps(model, averager, 1)
        plain.step()
        running_means.append(model[1].running_mean.clone())
    assert_close(model.teacher[1].running_mean, torch.stack(running_means).mean(0))
    model.double().load_state_dict(clone_state(model), assign=False)
    assert_identical(averager.average(), plain.average())


def test_module_works_under_autocast_and_torch_compile():
    model, inputs = create_mlp(torch.float32), create_examples(4, torch.float32)[0]
    averager = Averager(torch.compile(model, backend="eager"), EMA(0.5))
    teacher = torch.compile(averager.module, backend="eager", fullgraph=True)
    with torch.autocast("cpu"):
        for _ in range(3):
            model[0].weight.data += 0.1
            averager.step()
            outputs = teacher(inputs), averager.module(inputs)
            with averager.applied():
                assert_identical(outputs, (model(inputs),) * 2)


@pytest.mark.parametrize(
    "wrap",
    [torch.no_grad(), lambda forward: lambda inputs: forward(inputs)],
    ids=["wraps", "closure"],
)
def test_forward_that_is_bound_to_the_live_model_is_refused(wrap):
    model = create_mlp()
    model.forward = wrap(model.forward)
    with pytest.raises(InputError, match="refers to the live module"):
        Averager(model, SWA()).module(create_examples()[0])


def test_copies_of_the_module_are_independent():
    model = create_mlp()
    averager = Averager(model, SWA())
    model.averager = averager
    assert averager.module.averager is averager
    del averager.module.averager
    expected = clone_state(averager.module)
    copies = copy.deepcopy(averager.module), pickle.loads(pickle.dumps(averager.module))
    train_steps(model, averager, 2)
    for module in copies:
        module(create_examples()[0])
        assert_identical(clone_state(module), expected)
