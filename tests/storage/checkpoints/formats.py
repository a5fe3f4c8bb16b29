"""A state dict saved and loaded in each format, by the library that defines the format."""

import argparse
import warnings
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import nn


def create_small_network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(12, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 3))


def create_tiny_gpt():
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {"vocab_size": 20, "n_positions": 16, "n_embd": 16, "n_layer": 1, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(bos_token_id=0, eos_token_id=0, **sizes)).eval()


def save_tiny_tokenizer(directory):
    """Its tokens are the numbers from 0 to 19."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.WordLevel({str(i): i for i in range(20)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(directory)


def perturb_parameters(model, seed, scale=0.005):
    torch.manual_seed(seed)
    for parameter in model.parameters():
        parameter.data += parameter.requires_grad * scale * torch.randn_like(parameter)
    return model


def compute_mean_state(models):
    states = [model.state_dict() for model in models]
    return {name: torch.stack([s[name] for s in states]).mean(0) for name in states[0]}


def _save_nested(state, path):
    optimizer = {"state": {0: {"momentum_buffer": torch.ones(3)}}, "param_groups": [{"lr": 0.1}]}
    extras = {"args": argparse.Namespace(out=Path("a")), "best": np.float64(0.5), "epoch": 3}
    torch.save({"optimizer": optimizer, "model": state, "loss": torch.ones(()), **extras}, path)


def _save_distributed(state, path):
    import torch.distributed.checkpoint as dcp

    with warnings.catch_warnings(action="ignore"):
        dcp.save({"model": state, "optimizer": {"m": torch.ones(2)}, "step": 7}, checkpoint_id=path)


def _load_distributed(path):
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    with warnings.catch_warnings(action="ignore"):
        dcp_to_torch_save(path, path.parent / "plain.pt")
    return torch.load(path.parent / "plain.pt")["model"]


def _save_directory(state, path):
    path.mkdir()
    save_file(state, path / "model.safetensors")
    torch.save({"state": {}}, path / "optimizer.pt")


# Each format's suffix, save function and load function.
FORMATS = {
    "torch": (".pt", torch.save, torch.load),
    "nested": (".ckpt", _save_nested, lambda path: torch.load(path, weights_only=False)["model"]),
    "safetensors": (".safetensors", save_file, load_file),
    "directory": ("", _save_directory, lambda path: load_file(path / "model.safetensors")),
    "distributed": ("", _save_distributed, _load_distributed),
}


def save_run(directory, states, format_name="torch"):
    suffix, save, _ = FORMATS[format_name]
    directory.mkdir(exist_ok=True)
    paths = [directory / f"step-{8 + i}{suffix}" for i in range(len(states))]
    for state, path in zip(states, paths, strict=True):
        save(state, path)
    return paths
