"""The average loads where its inputs load."""

from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

from talweg import InputError, average_checkpoints
from talweg.storage.checkpoints import load_weights
from tests.distributed.launch import launch
from tests.storage.checkpoints.formats import (
    compute_mean_state,
    create_tiny_gpt,
    perturb_parameters,
)


def test_sharded_directories_with_tied_embeddings_load_with_from_pretrained(tmp_path):
    models = [perturb_parameters(create_tiny_gpt(), seed) for seed in range(3)]
    for step, model in zip((9, 10, 11), models, strict=True):
        directory = tmp_path / f"out/checkpoint-{step}"
        model.save_pretrained(directory, max_shard_size=f"{step - 4}KB")
        (directory / "tokenizer.json").write_text("{}")
        torch.save(model.state_dict(), directory / "pytorch_model.bin")
    out = average_checkpoints(tmp_path / "out", tmp_path / "mean").path
    assert_close(type(models[0]).from_pretrained(out).state_dict(), compute_mean_state(models))
    assert len(list(out.glob("model-*.safetensors"))) > 1
    assert (out / "tokenizer.json").exists()
    assert not (out / "pytorch_model.bin").exists()


def test_tensors_that_transformers_fuses_as_it_loads_fit_the_model(tmp_path):
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 9}
    config = MixtralConfig(num_attention_heads=2, num_key_value_heads=2, **sizes)
    saved, other = MixtralForCausalLM(config), MixtralForCausalLM(config)
    saved.save_pretrained(tmp_path)
    assert not load_file(tmp_path / "model.safetensors").keys() <= saved.state_dict().keys()
    load_weights(other, tmp_path)
    assert_close(other.state_dict(), saved.state_dict())
    with pytest.raises(InputError, match="lacks"):
        load_weights(create_tiny_gpt(), tmp_path)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_transformers_is_asked_once_for_names_that_it_only_renames(dtype, tmp_path, monkeypatch):
    from transformers import GPTNeoXConfig, GPTNeoXForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 9}
    model = GPTNeoXForCausalLM(GPTNeoXConfig(num_attention_heads=2, **sizes))
    spy = Mock(wraps=GPTNeoXForCausalLM.from_pretrained)
    monkeypatch.setattr(GPTNeoXForCausalLM, "from_pretrained", spy)
    for seed in range(3):
        # The first has equal biases, which must not be confused with each other.
        saved = GPTNeoXForCausalLM(GPTNeoXConfig(num_attention_heads=2, **sizes))
        (perturb_parameters(saved, seed) if seed else saved).to(dtype).save_pretrained(tmp_path)
        load_weights(model, tmp_path)
        assert_close(model.state_dict(), saved.float().state_dict(), rtol=0, atol=0)
    assert spy.call_count == 1


def test_a_lightning_checkpoint_loads_with_its_hyperparameters(tmp_path):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Module(lightning.LightningModule):
        def __init__(self, width):
            super().__init__()
            self.save_hyperparameters()
            self.net = nn.Linear(width, 1)

        def training_step(self, batch):
            self.log("loss", loss := self.net(torch.ones(2, 3)).square().mean())
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.1)

    saver = ModelCheckpoint(tmp_path / "run", monitor="loss", save_top_k=3, save_last=True)
    options = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    lightning.Trainer(max_epochs=3, callbacks=[saver], **options).fit(Module(3), range(1))
    assert not average_checkpoints(tmp_path / "run", tmp_path / "mean.ckpt").notes
    models = [Module.load_from_checkpoint(path) for path in tmp_path.glob("run/epoch*")]
    assert len(models) == 3
    assert_close(
        Module.load_from_checkpoint(tmp_path / "mean.ckpt").state_dict(), compute_mean_state(models)
    )


def _save_shards(rank, world_size, directory):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    mesh = init_device_mesh("cpu", (world_size,))
    for step in 1, 2:
        full_tensor = step * torch.arange(15.0).view(5, 3)
        state = {str(dim): distribute_tensor(full_tensor, mesh, [Shard(dim)]) for dim in (0, 1)}
        dcp.save({"app": {"model": state}}, checkpoint_id=directory / f"run/step-{step}")


def test_distributed_shards_are_reassembled(tmp_path):
    import torch.distributed.checkpoint as dcp

    launch(_save_shards, 2, tmp_path)
    average_checkpoints(tmp_path / "run", tmp_path / "mean")
    state = {"0": torch.zeros(5, 3), "1": torch.zeros(5, 3)}
    dcp.load({"app": {"model": state}}, checkpoint_id=tmp_path / "mean")
    assert_close(state, dict.fromkeys("01", 1.5 * torch.arange(15.0).view(5, 3)))
