"""The callbacks on two processes: Lightning under DDP and FSDP2, and the Trainer under DDP."""

import os
import warnings

import pytest
from torch.testing import assert_close

from talweg import SWA
from talweg.distributed.shards import gather_full_tensors
from tests.averaging.training import (
    compute_reference_statistics,
    create_batchnorm_mlp,
    create_examples,
    get_statistics,
)
from tests.distributed.launch import launch


def run_lightning(kind, world_size, directory):
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
    from torch.distributed.fsdp import fully_shard

    from talweg.integrations.lightning import AveragingCallback, load_average
    from tests.integrations.lightning_runs import (
        Module,
        create_loader,
        create_trainer,
        create_validation_loader,
    )

    class Sharded(Module):
        def configure_model(self):
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def fit(resume):
        module = Module() if kind == "ddp" else Sharded()
        strategy = DDPStrategy() if kind == "ddp" else ModelParallelStrategy(world_size, 1)
        checkpoint_callback = ModelCheckpoint(directory / kind, "{epoch}", save_top_k=-1)
        callback = AveragingCallback(SWA(1))
        trainer = create_trainer(
            directory, callback, checkpoint_callback, strategy=strategy, devices=world_size
        )
        trainer.fit(module, create_loader(), create_validation_loader(), ckpt_path=resume)
        return gather_full_tensors(module.net.state_dict())

    final, loaded = fit(None), Module()
    load_average(loaded, directory / kind / "epoch=2.ckpt")
    return final, fit(directory / kind / "epoch=1.ckpt"), loaded.net.state_dict()


def run_trainer(directory):
    from talweg.integrations.transformers import AveragingCallback
    from tests.integrations.trainer_runs import WeightRecorder, compute_mean, create_trainer

    def train(resume):
        history = WeightRecorder()
        trainer = create_trainer(directory, AveragingCallback(SWA(3)), history, ddp_backend="gloo")
        trainer.train(resume_from_checkpoint=resume)
        return trainer.model.state_dict(), history.weights

    (final, history), (resumed, _) = train(None), train(str(directory / "checkpoint-5"))
    return final, resumed, compute_mean(history[2:])


def run_worker(rank, world_size, directory):
    warnings.simplefilter("ignore")
    sizes = dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(world_size))
    os.environ.update(sizes, RANK=str(rank), LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1")
    results = {kind: run_lightning(kind, world_size, directory) for kind in ("ddp", "fsdp")}
    return results | {"trainer": run_trainer(directory / "trainer")}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return launch(run_worker, 2, tmp_path_factory.mktemp("callbacks"))


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_lightning_pools_statistics_and_resumes(results, kind):
    final, resumed, loaded = results[0][kind]
    assert_close(loaded, final)
    assert_close(resumed, final)
    assert_close(final, results[0]["ddp"][0])
    model = create_batchnorm_mlp(depth=2)
    model.load_state_dict(final)
    assert_close(get_statistics(model), compute_reference_statistics(model, create_examples(64)[0]))


def test_the_trainer_ends_on_the_average_on_every_rank_and_resumes(results):
    for result in results:
        final, resumed, expected = result["trainer"]
        assert_close(final, expected)
        assert_close(resumed, final)
