"""Averaging on 2 and 3 processes, under DDP and FSDP2, against one process on the same batches."""

import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from safetensors.torch import load_file
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict as optimizer_state
from torch.distributed.checkpoint.state_dict import set_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from talweg import EMA, PSWA, SWA, Averager, Objective, PowerEMA, Window, load_run, reconstruct_ema
from talweg.averaging import refresh_batchnorm
from talweg.distributed.shards import gather_full_tensors, get_real_shard
from tests.averaging.training import (
    create_batchnorm_mlp,
    create_examples,
    create_mlp,
    create_sgd,
    run_training_step,
    split_batches,
)
from tests.distributed.launch import launch

RULES = {"swa": SWA(1, 2), "ema": EMA(0.9), "window": Window(3), "guarded": PSWA(0, 3)}
CASES = [("ddp", "swa"), ("ddp", "guarded"), *(("fsdp", name) for name in list(RULES)[1:])]
BATCHES = split_batches(*create_examples(), [41, 2, 30, 1, 26])
CHECKPOINT_STEP, TOTAL_STEPS = 4, 7


def wrap_model(model, wrapper, **fsdp_options):
    if wrapper == "ddp":
        return DistributedDataParallel(model)
    if wrapper == "fsdp":
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for part in (model[0], model[-1], model):
            fully_shard(part, mesh=mesh, **fsdp_options)
    return model


class TrainingRun:
    """Every rank trains on the same examples, so that training itself equals one process's."""

    def __init__(self, wrapper, name, batches, **options):
        self.unwrapped = create_batchnorm_mlp(depth=2)
        self.model = wrap_model(self.unwrapped, wrapper)
        self.optimizer = create_sgd(self.model)
        if name == "guarded":
            options["guard"] = Objective(self.model, BATCHES, F.cross_entropy)
        self.averager = Averager(
            self.model, RULES[name], optimizer=self.optimizer, batchnorm_data=batches, **options
        )

    def train(self, last_step):
        for step in range(self.averager.steps, last_step):
            run_training_step(self.model, self.optimizer, step)
            self.averager.step()
        return self

    def state_dict(self):
        return {
            "model": self.unwrapped.state_dict(),
            "optimizer": optimizer_state(self.unwrapped, self.optimizer),
            "averager": self.averager.state_dict(),
        }

    def resume(self, directory):
        state = self.state_dict()
        dcp.load(state, checkpoint_id=directory)
        self.unwrapped.load_state_dict(state["model"])
        set_optimizer_state_dict(self.unwrapped, self.optimizer, state["optimizer"])
        self.averager.load_state_dict(state["averager"])
        return self

    def get_result(self):
        restarts = torch.tensor([period.restarted for period in self.averager.periods])
        return gather_full_tensors([self.averager.average(), self.unwrapped.state_dict(), restarts])


def capture_error(function):
    try:
        function()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def generate_failing_batches(rank):
    yield BATCHES[0]
    if rank == 1:
        raise OSError("The disk is gone.")


def measure_communication(wrapper):
    """Return the collectives of one sample, and this rank's size of the average in bytes."""

    class RecordCollectives(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if "c10d" in function.namespace:
                collectives.append((function.overloadpacket.__name__, args[0][0].nbytes))
            return function(*args, **(kwargs or {}))

    averager, collectives = Averager(wrap_model(create_mlp(torch.float32), wrapper), SWA()), []
    with RecordCollectives():
        averager.step()
        with averager.applied():
            pass
    means = averager.state_dict()["means"][0]["rows"][0].values()
    return collectives, sum(get_real_shard(tensor).nbytes for tensor in means)


def sample_nan_on_one_shard(rank):
    model = wrap_model(create_mlp(), "fsdp")
    averager = Averager(model, SWA())
    for parameter in model.parameters():
        get_real_shard(parameter).add_(torch.nan if rank == 1 else 1)
    averager.step()
    return averager.num_skipped, gather_full_tensors(averager.average())


def train_with_snapshots(wrapper, directory):
    """The model has a spectral norm, whose vectors are recomputed from the gathered weight."""
    model = create_mlp()
    torch.nn.utils.parametrizations.spectral_norm(model[0])
    model = wrap_model(model, wrapper)
    optimizer = create_sgd(model)
    averager = Averager(model, PowerEMA(), snapshot_directory=directory, snapshot_every=2)
    for step in range(6):
        run_training_step(model, optimizer, step)
        averager.step()
    return gather_full_tensors(averager.average())


def train_with_teacher(wrapper, rank=0, ranks=1):
    """The ranks train on disjoint examples, and the middle layer belongs to the root FSDP unit."""
    student = torch.nn.Sequential(*create_mlp(), torch.nn.Linear(3, 3).double())
    student[0].bias.requires_grad_(False)
    model = wrap_model(student, wrapper)
    optimizer, averager = create_sgd(model), Averager(model, EMA(lambda step: step / 10))
    inputs, labels = create_examples(12)
    for _ in range(4):
        logits = model(inputs[rank::ranks])
        targets = averager.module(inputs[rank::ranks] + 0.1)
        (F.cross_entropy(logits, labels[rank::ranks]) + F.mse_loss(logits, targets)).backward()
        optimizer.step(), optimizer.zero_grad(), averager.step()
    return averager.module(inputs), gather_full_tensors(dict(averager.module.state_dict()))


def run_mixed_precision_teacher():
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, output_dtype=torch.float32)
    model, inputs = wrap_model(create_mlp(), "fsdp", mp_policy=policy), create_examples(4)[0]
    averager = Averager(model, SWA())
    teacher = averager.module
    get_real_shard(model[0].weight).add_(1)
    averager.step()
    with averager.applied(), torch.no_grad():
        return teacher(inputs), model(inputs)


def run_rank(rank, ranks, directory, previous_directory):
    warnings.simplefilter("ignore")
    local_batches, results = BATCHES[rank::ranks], {}
    for wrapper, name in CASES:
        case = f"{wrapper}-{name}"
        run = TrainingRun(wrapper, name, local_batches, run=directory / f"{case}-log").train(
            CHECKPOINT_STEP
        )
        dcp.save(run.state_dict(), checkpoint_id=directory / case)
        results[case] = run.train(TOTAL_STEPS).get_result()
        run.averager.save(directory / f"{case}.safetensors")
        if previous_directory:
            resumed = TrainingRun(wrapper, name, local_batches).resume(previous_directory / case)
            results[f"{case}-resumed"] = resumed.train(TOTAL_STEPS).get_result()

    independent = TrainingRun(None, "ema", BATCHES, distributed=False).train(CHECKPOINT_STEP + rank)
    source = TrainingRun(None, "ema", BATCHES, distributed=False).train(CHECKPOINT_STEP)
    sharded = TrainingRun("fsdp", "ema", local_batches)
    sharded.averager.load_state_dict(source.averager.state_dict())
    unbalanced = create_batchnorm_mlp()
    refresh_batchnorm(wrap_model(unbalanced, "ddp"), BATCHES if rank == 1 else [])
    invalid_batches = [(torch.zeros(4, 5 + rank).double(), None)]
    return results | {
        "independent": independent.averager.num_samples,
        "from one process": gather_full_tensors(sharded.averager.average()),
        "unbalanced": unbalanced.state_dict(),
        "power ema": train_with_snapshots("fsdp", directory / "snapshots"),
        "teacher": [train_with_teacher(wrapper, rank, ranks) for wrapper in ("ddp", "fsdp")],
        "mixed-precision teacher": run_mixed_precision_teacher(),
        "nan": sample_nan_on_one_shard(rank),
        "traffic": {wrapper: measure_communication(wrapper) for wrapper in ("ddp", "fsdp")},
        "loader error": capture_error(
            lambda: TrainingRun("fsdp", "swa", generate_failing_batches(rank))
        ),
        "ddp error": capture_error(lambda: TrainingRun("ddp", "swa", invalid_batches)),
        "fsdp error": capture_error(lambda: TrainingRun("fsdp", "swa", invalid_batches)),
    }


@pytest.fixture(scope="module")
def launches(tmp_path_factory):
    directories = {ranks: tmp_path_factory.mktemp(f"ranks{ranks}") for ranks in (2, 3)}
    two = launch(run_rank, 2, directories[2], None)
    return {
        2: (two, directories[2]),
        3: (launch(run_rank, 3, directories[3], directories[2]), directories[3]),
    }


@pytest.fixture(params=[2, 3])
def results(launches, request):
    return launches[request.param][0]


@pytest.mark.parametrize(("wrapper", "name"), CASES)
def test_averages_statistics_and_restarts_equal_one_processes(launches, wrapper, name):
    case, single = f"{wrapper}-{name}", TrainingRun(None, name, BATCHES).train(TOTAL_STEPS)
    for results, directory in launches.values():
        assert_close(results[0][case], single.get_result())
        assert_close(load_file(directory / f"{case}.safetensors"), single.get_result()[0])
        assert [e.kind for e in load_run(directory / f"{case}-log").events].count("start") == 1
    assert_close(launches[3][0][0][f"{case}-resumed"], single.get_result())


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_sharded_state_resumes_in_one_process_and_back(launches):
    resumed = TrainingRun(None, "window", BATCHES).resume(launches[3][1] / "fsdp-window")
    assert_close(
        resumed.train(TOTAL_STEPS).get_result(),
        TrainingRun(None, "window", BATCHES).train(TOTAL_STEPS).get_result(),
    )
    expected = TrainingRun(None, "ema", BATCHES).train(CHECKPOINT_STEP).averager.average()
    assert_close(launches[3][0][0]["from one process"], expected)


def test_sharded_snapshots_and_derived_state_equal_one_process(launches, tmp_path):
    expected_average = train_with_snapshots(None, tmp_path)
    expected = reconstruct_ema(tmp_path, 0.07).state_dict()
    for results, directory in launches.values():
        assert_close(results[0]["power ema"], expected_average)
        assert_close(reconstruct_ema(directory / "snapshots", 0.07).state_dict(), expected)


def test_mean_teacher_under_ddp_and_fsdp2_equals_one_process(results):
    expected_output, expected_state = train_with_teacher(None)
    assert_close([state for _, state in results[0]["teacher"]], [expected_state] * 2)
    for result in results:
        assert_close([output for output, _ in result["teacher"]], [expected_output] * 2)
        assert_close(*result["mixed-precision teacher"], rtol=0, atol=0)


def test_ranks_without_batches_get_the_pooled_statistics(results):
    model = create_batchnorm_mlp()
    refresh_batchnorm(model, BATCHES)
    for result in results:
        assert_close(result["unbalanced"], model.state_dict())


def test_nan_in_one_shard_rejects_the_sample_on_all_ranks(results):
    assert [result["nan"][0] for result in results] == [1] * len(results)
    assert_close(results[0]["nan"][1], dict(create_mlp().state_dict()))


def test_ranks_can_average_independently(results):
    assert [result["independent"] for result in results] == [
        CHECKPOINT_STEP + n for n in range(len(results))
    ]


def test_each_rank_holds_its_own_shard_and_sends_at_most_a_byte(results):
    total_bytes = 4 * sum(parameter.numel() for parameter in create_mlp().parameters())
    assert sum(result["traffic"]["fsdp"][1] for result in results) == total_bytes
    for result in results:
        assert result["traffic"]["ddp"] == ([], total_bytes)
        assert result["traffic"]["fsdp"][0] == [("allreduce_", 1)]


@pytest.mark.parametrize("kind", ["loader error", "ddp error", "fsdp error"])
def test_error_on_one_rank_ends_the_call_on_all(results, kind):
    cause = "The disk is gone" if kind == "loader error" else "cannot be multiplied"
    assert results[0][kind].startswith("TalwegError: Rank 1 failed")
    assert all(cause in result[kind] for result in results)
