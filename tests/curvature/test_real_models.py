"""Pretrained models from the Hugging Face hub and graph networks, against differenced gradients."""

import pytest
import torch
import torch.nn.functional as F
import transformers

import talweg
from tests.curvature.reference import (
    compute_difference_hvp,
    compute_relative_error,
    create_direction,
)

SENTENCES = ["The valley floor is flat.", "Rivers follow the lowest line through the hills."]


def load_language_model():
    name = "distilbert/distilgpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, pad_token="<|endoftext|>")
    batch = dict(tokenizer(SENTENCES, padding=True, return_tensors="pt"))
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    model.transformer.wte.requires_grad_(False)

    def compute_loss(model):
        # The model's own loss would round the logits to float32.
        logits = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
        return F.cross_entropy(logits[:, :-1].mT, batch["labels"][:, 1:])

    return model, batch, compute_loss


def load_encoder():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    batch = dict(tokenizer(SENTENCES, padding=True, return_tensors="pt"))
    batch["labels"] = torch.tensor([0, 1])
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    return model, batch, lambda model: model(**batch).loss


def load_resnet():
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    images, labels = torch.randn(2, 3, 32, 32), torch.tensor([3, 700])
    batch = {"pixel_values": images, "labels": labels}
    return model, batch, lambda model: F.cross_entropy(model(images.double()).logits, labels)


@pytest.mark.parametrize("build", [load_language_model, load_encoder, load_resnet])
def test_pretrained_models_use_the_rules_and_match_differences(build):
    torch.manual_seed(0)
    model, batch, compute_loss = build()
    hessian = talweg.Hessian(talweg.Objective(model, [batch]))
    vector = create_direction(hessian.shape[0], torch.float32)
    # A short step, so that it crosses no ReLU's kink.
    assert (
        compute_relative_error(
            hessian @ vector, compute_difference_hvp(model, compute_loss, vector, 1e-11)
        )
        < 1e-3
    )
    assert hessian.tuned


def create_graphs():
    from torch_geometric.data import Data

    torch.manual_seed(0)
    return [
        Data(
            x=torch.randn(nodes, 4, dtype=torch.float64),
            edge_index=torch.randint(nodes, (2, 3 * nodes)),
            y=torch.randint(3, (1,)),
        )
        for nodes in (5, 9, 4, 7, 6)
    ]


def classify_graphs(model, batch):
    from torch_geometric.nn import global_mean_pool

    return global_mean_pool(model(batch.x, batch.edge_index), batch.batch), batch.y


@pytest.mark.graphs
@pytest.mark.parametrize("kind", ["GCN", "GraphSAGE", "GAT", "GIN"])
def test_graph_networks_in_uneven_batches(kind, tuned):
    from torch_geometric import nn as graph_nn
    from torch_geometric.data import Batch

    graphs = create_graphs()
    model = getattr(graph_nn, kind)(4, 6, 2, 3, act="tanh").double().eval()
    batches = [Batch.from_data_list(part) for part in (graphs[:4], graphs[4:])]
    hessian = talweg.Hessian(
        talweg.Objective(model, batches, F.cross_entropy, forward=classify_graphs)
    )
    vector, full_batch = create_direction(hessian.shape[0]), Batch.from_data_list(graphs)
    expected = compute_difference_hvp(
        model, lambda m: F.cross_entropy(*classify_graphs(m, full_batch)), vector
    )
    assert compute_relative_error(hessian @ vector, expected) < 1e-8


def test_batch_statistics_over_many_pixels_keep_float32s_digits():
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(1, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.Tanh()
    model = torch.nn.Sequential(*layers, torch.nn.Flatten(), torch.nn.Linear(8 * 30 * 30, 3))
    x, y = (torch.rand(256, 1, 32, 32) > 0.9).float(), torch.randint(3, (256,))
    hessian = talweg.Hessian(talweg.Objective(model, [(x, y)], F.cross_entropy, mode="train"))
    vector = create_direction(hessian.shape[0])
    expected = compute_difference_hvp(model, lambda m: F.cross_entropy(m(x.double()), y), vector)
    assert compute_relative_error(hessian @ vector, expected) < 2e-5
