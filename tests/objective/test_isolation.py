"""Measuring changes nothing: runs with and without measurements agree bit for bit."""

import copy
import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from random import random as draw_uniform
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

import talweg
from talweg import Objective
from talweg.objective.loaders import preserve_loader_state
from talweg.objective.rng import preserve_rng_state

torch.manual_seed(0)
inputs, labels = torch.randn(16, 6), torch.randint(4, (16,))


class StatefulLayer(nn.Module):
    def __init__(self, update):
        super().__init__()
        self.update = update
        self.trainable = nn.Parameter(torch.ones(4))
        self.frozen = nn.Parameter(torch.ones(4), requires_grad=False)
        self.small_buffer, self.large_buffer = (nn.Buffer(torch.ones(n)) for n in (4, 100_000))
        self.attribute, self.array = torch.ones(4), np.ones(4, dtype=np.float32)
        self.history, self.helper = [], SimpleNamespace(scale=torch.ones(4), step=0)
        self.generators = torch.Generator().manual_seed(0), np.random.default_rng(0)

    def forward(self, hidden):
        with torch.no_grad():
            noise = self.update(self, hidden.mean(0).tanh())
        hidden = hidden * self.trainable * self.frozen * self.large_buffer[:4] * self.small_buffer
        scale = 1 + (len(self.history) + self.helper.step) / 10
        scale += noise if isinstance(noise, float) else 0
        return hidden * self.attribute * torch.tensor(self.array) * self.helper.scale * scale


UPDATES = {
    "frozen through data": lambda m, x: m.frozen.data.lerp_(x, 0.1),
    "frozen in place": lambda m, x: m.frozen.add_(x),
    "frozen data replaced": lambda m, x: setattr(m.frozen, "data", m.frozen + x),
    "frozen by out": lambda m, x: torch.add(m.frozen, x, out=m.frozen.data),
    "frozen by foreach": lambda m, x: torch._foreach_add_([m.frozen.data], [x]),
    "trainable": lambda m, x: m.trainable.data.mul_(0.9),
    "small buffer": lambda m, x: m.small_buffer.add_(x),
    "large buffer": lambda m, x: m.large_buffer.__setitem__(slice(4), m.large_buffer[:4] + x),
    "attribute": lambda m, x: m.attribute.data.add_(x),
    "array": lambda m, x: np.multiply(m.array, 0.9, out=m.array),
    "list": lambda m, x: m.history.append(1),
    "helper tensor": lambda m, x: m.helper.scale.add_(x),
    "helper number": lambda m, x: setattr(m.helper, "step", m.helper.step + 1),
    "torch generator": lambda m, x: torch.rand((), generator=m.generators[0]).item(),
    "numpy generator": lambda m, x: m.generators[1].random(),
}


def train_model(name, location, is_measured):
    torch.manual_seed(0)
    model, layer = nn.Sequential(nn.Linear(6, 4)), StatefulLayer(UPDATES[name])

    def compute_loss(output, target):
        return F.cross_entropy(layer(output), target)

    loss = compute_loss if location == "loss" else F.cross_entropy
    if location == "model":
        model.append(layer)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    objective = Objective(model, [(inputs, labels)] * 2, loss, mode="train")
    for _ in range(3):
        optimizer.zero_grad()
        loss(model(inputs), labels).backward()
        optimizer.step()
        if is_measured:
            objective.value()
            talweg.Hessian(objective).gradient()
    return model.state_dict(), layer.state_dict()


@pytest.mark.parametrize("location", ["model", "loss"])
@pytest.mark.parametrize("name", UPDATES)
def test_state_that_a_forward_pass_updates_is_preserved(name, location):
    actual, expected = (train_model(name, location, flag) for flag in (True, False))
    assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", list(UPDATES)[:9])
def test_a_graph_keeps_the_updated_values_after_they_are_undone(name):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 4), StatefulLayer(UPDATES[name]))
    reference = copy.deepcopy(model)
    F.cross_entropy(reference(inputs), labels).backward()
    objective = Objective(model, [(inputs, labels)], F.cross_entropy)
    with objective.isolate_state():
        evaluation = objective.evaluate((inputs, labels))
    evaluation.loss.backward()
    assert_close(model[0].weight.grad, reference[0].weight.grad, rtol=0, atol=0)
    assert model[1].frozen._version == 0


def test_an_embedding_with_max_norm_is_preserved_after_an_error():
    model = nn.Embedding(4, 4, max_norm=0.1)
    expected = model.weight.detach().clone()
    with pytest.raises(ZeroDivisionError):
        Objective(model, [(labels, labels)], lambda *_: 1 / 0).value()
    assert torch.equal(model.weight, expected)


class InPlaceDouble(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, cotangent):
        return 2 * cotangent


def test_a_custom_function_may_mark_a_view_dirty():
    model = nn.Linear(6, 4)
    with Objective(model, []).isolate_state():
        actual = InPlaceDouble.apply(model(inputs).view(-1))
    assert torch.equal(actual, 2 * model(inputs).view(-1))


def test_large_running_statistics_are_preserved():
    model = nn.BatchNorm1d(70_000)
    Objective(model, [(torch.randn(2, 70_000), labels[:2])], F.cross_entropy, mode="train").value()
    assert not model.running_mean.any()


def test_weights_are_not_copied():
    model = nn.Sequential(nn.Linear(6, 1000), nn.ReLU(True), nn.Linear(1000, 1000))
    model.quantized = nn.Buffer(torch.zeros(1_000_000, dtype=torch.int8))
    objective = Objective(model.requires_grad_(False), [(inputs, labels)], F.cross_entropy)
    with torch.profiler.profile(profile_memory=True) as profile:
        objective.value()
    assert sum(max(event.self_cpu_memory_usage, 0) for event in profile.events()) < 500_000


@pytest.mark.parametrize("wrap", [lambda x: {"x": x}, lambda x: SimpleNamespace(x=x)])
def test_a_batch_that_is_edited_in_place_is_preserved(wrap):
    model, images = nn.Linear(6, 4), inputs.clone()

    def forward(model, batch):
        return model((batch.pop("x") if isinstance(batch, dict) else batch.x).div_(2)), labels

    objective = Objective(model, [wrap(images)], F.cross_entropy, forward=forward)
    assert objective.value() == objective.value() == F.cross_entropy(model(inputs / 2), labels)
    assert torch.equal(images, inputs)


class Augmentation:
    def __init__(self, generator):
        self.generator = generator

    def __call__(self):
        if isinstance(self.generator, torch.Generator):
            return torch.rand((), generator=self.generator)
        return self.generator.random()


class AugmentedDataset(Dataset):
    def __init__(self, generator):
        self.transforms = [Augmentation(generator)]

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return index + self.transforms[0]()


class ResumableStream(IterableDataset):
    def __init__(self, source):
        self.position, self.source = 0, source

    def __iter__(self):
        while True:
            self.position += 1
            yield self.position * next(self.source)


class ShufflingSampler(Sampler):
    def __init__(self, indices):
        self.epoch, self.indices = 0, indices

    def __iter__(self):
        self.epoch += 1
        np.random.default_rng(self.epoch).shuffle(self.indices)
        return iter(self.indices)


LOADERS = {
    "numpy transform": lambda: DataLoader(AugmentedDataset(np.random.default_rng(0)), 2),
    "python transform": lambda: DataLoader(AugmentedDataset(random.Random(0)), 2),
    "torch transform": lambda: DataLoader(AugmentedDataset(torch.Generator().manual_seed(0)), 2),
    "stream over an iterator": lambda: DataLoader(ResumableStream(iter(range(99))), 2),
    "stream over a generator": lambda: DataLoader(ResumableStream(n for n in range(99)), 2),
    "list sampler": lambda: DataLoader(range(8), 2, sampler=ShufflingSampler(list(range(8)))),
    "array sampler": lambda: DataLoader(range(8), 2, sampler=ShufflingSampler(np.arange(8))),
    "shuffled": lambda: DataLoader(range(8), 2, True, generator=torch.Generator().manual_seed(3)),
}


@pytest.mark.parametrize("name", LOADERS)
def test_a_pass_does_not_advance_a_loader(name):
    def read_epochs(is_measured):
        loader, batches = LOADERS[name](), []
        for _ in range(2):
            for batch in itertools.islice(loader, 4):
                batches.append(batch.tolist())
                if is_measured:
                    with preserve_loader_state(loader) as copied:
                        assert len(list(itertools.islice(copied, 3))) == 3
        return batches

    assert read_epochs(True) == read_epochs(False)


def draw_numbers():
    return random.random(), random.gauss(), np.random.rand(), torch.rand(()).item()


def seed_generators(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


@pytest.fixture
def prefetch_thread():
    with ThreadPoolExecutor(1) as executor:
        executor.submit(int).result()
        yield executor


def test_a_thread_that_draws_during_a_measurement_keeps_its_stream(prefetch_thread):
    draws = []

    def forward(model, batch):
        draws.append(prefetch_thread.submit(draw_numbers).result())
        return F.dropout(model(batch[0])) * sum(draw_numbers()), batch[1]

    objective = Objective(nn.Linear(6, 4), [(inputs, labels)], F.cross_entropy, forward=forward)
    seed_generators(5)
    assert objective.value() == objective.value()
    draws.append(draw_numbers())
    seed_generators(5)
    assert draws == [draw_numbers() for _ in range(3)]


@pytest.mark.parametrize("has_threads", [False, True])
@pytest.mark.parametrize(
    "isolate", [lambda: preserve_rng_state(seed=7), Objective(nn.Tanh(), [], seed=7).isolate_state]
)
def test_seeded_numbers_do_not_depend_on_other_threads(isolate, has_threads, monkeypatch):
    monkeypatch.setattr(threading, "active_count", lambda: 1 + has_threads)
    layer = nn.TransformerEncoderLayer(6, 2, 8, 0.3)
    recurrent = nn.GRU(6, 3, 2, dropout=0.5)

    def draw_all():
        tensors = layer(inputs), recurrent(inputs)[0], torch.randperm(9), torch.randn_like(inputs)
        others = F.dropout1d(inputs), F.gumbel_softmax(inputs), torch.poisson(inputs.abs())
        return draw_numbers(), tensors, others, torch.randint(9, (5,)), torch.empty(3).normal_()

    seed_generators(7)
    expected = draw_all()
    seed_generators(1)
    expected_next = draw_numbers()
    seed_generators(1)
    with isolate():
        actual = draw_all()
        draw_uniform()
    assert_close((actual, draw_numbers()), (expected, expected_next), rtol=0, atol=0)


def test_checkpointing_replays_dropout_beside_another_thread(prefetch_thread):
    ones, state = torch.ones(50, requires_grad=True), torch.get_rng_state()
    with preserve_rng_state(seed=0):
        output = checkpoint(F.dropout, ones, use_reentrant=False)
    output.sum().backward()
    assert torch.equal(ones.grad, output)
    assert torch.equal(torch.get_rng_state(), state)


def test_the_mps_generator_is_seeded_and_restored(monkeypatch):
    generator = torch.Generator().manual_seed(5)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "get_rng_state", generator.get_state)
    monkeypatch.setattr(torch.mps, "set_rng_state", generator.set_state)
    monkeypatch.setattr(torch.mps, "manual_seed", generator.manual_seed)
    with preserve_rng_state(seed=7):
        assert generator.initial_seed() == 7
    assert generator.initial_seed() == 5
