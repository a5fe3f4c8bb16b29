import json

import numpy as np
import peft
import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from typer.testing import CliRunner

from talweg import InputError
from talweg.cli.app import app
from talweg.tasks import load_task


def write_images(directory, class_names):
    """Return one image for each class."""
    generator, images = np.random.default_rng(0), []
    for name in class_names:
        (directory / name).mkdir(parents=True)
        images.append(Image.fromarray(generator.integers(256, size=(20, 24, 3), dtype=np.uint8)))
        images[-1].save(directory / name / "a.PNG")
        (directory / name / "._a.png").write_text("metadata that macOS adds")
    return images


def save_vit(directory, **settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "image_size": 16, "patch_size": 8}
    config = transformers.ViTConfig(
        num_hidden_layers=1, num_attention_heads=2, initializer_range=0.5, **sizes, **settings
    )
    (model := transformers.ViTForImageClassification(config).eval()).save_pretrained(directory)
    (processor := transformers.ViTImageProcessor(size=16)).save_pretrained(directory)
    return model, processor


@pytest.mark.parametrize(
    ("settings", "class_names", "labels"),
    [
        ({"id2label": {0: "owl", 1: "dog", 2: "cat"}}, ["cat", "Owl"], [2, 0]),
        ({"num_labels": 12}, ["11", "2"], [11, 2]),
        ({"num_labels": 2}, ["dog", "cat"], [1, 0]),
    ],
)
def test_directories_map_to_classes(tmp_path, settings, class_names, labels):
    model, processor = save_vit(tmp_path / "model", **settings)
    images = write_images(tmp_path / "images", class_names)
    task = load_task(tmp_path / "model", tmp_path / "images", device="cpu")
    expected = model(**processor(images, return_tensors="pt"), labels=torch.tensor(labels)).loss
    assert task.objective.value() == pytest.approx(expected.item())


@pytest.mark.parametrize(
    ("class_names", "message"),
    [
        (["cat", "dog", "owl"], "unknown label 'cat'"),
        (["train", "val"], "holds splits"),
        (["0", "1"], r"b\.jpg cannot be read as an image"),
    ],
)
def test_a_bad_directory_raises_input_error(tmp_path, class_names, message):
    save_vit(tmp_path / "model")
    write_images(tmp_path / "images", class_names)
    (tmp_path / "images" / class_names[0] / "b.jpg").write_text("")
    with pytest.raises(InputError, match=message):
        load_task(tmp_path / "model", tmp_path / "images")


@pytest.mark.parametrize("library", ["transformers", "timm"])
def test_an_adapter_with_a_new_head(tmp_path, library):
    if library == "timm":
        timm.models.save_for_hf(timm.create_model("test_vit"), tmp_path, safe_serialization=True)
        model = timm.create_model(f"local-dir:{tmp_path}", pretrained=True, num_classes=3)
    else:
        model_class = type(save_vit(tmp_path)[0])
        model = model_class.from_pretrained(tmp_path, num_labels=3, ignore_mismatched_sizes=True)
    config = peft.LoraConfig(
        r=2,
        target_modules=["fc1"],
        modules_to_save=["head", "classifier"],
        init_lora_weights=False,
    )
    (model := peft.get_peft_model(model, config).eval()).save_pretrained(tmp_path / "a" / "b")
    write_images(tmp_path / "images", "xyz")
    task = load_task(tmp_path / "a" / "b", tmp_path / "images", base_model=tmp_path, device="cpu")
    pixels, labels = task.objective.batches[0]
    output = model(pixels)
    expected = F.cross_entropy(getattr(output, "logits", output), labels)
    assert task.objective.value() == pytest.approx(expected.item())


def test_a_timm_architecture_takes_a_bare_checkpoint(tmp_path):
    model = timm.create_model("test_resnet", num_classes=2).eval()
    torch.save({"state_dict": model.state_dict()}, tmp_path / "last.pth.tar")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    pixels = torch.stack(list(map(transform, write_images(tmp_path / "images", ["c2", "c10"]))))
    options = [
        "--model",
        "test_resnet",
        "--steps",
        "2",
        "--last-layers",
        "1",
        "--device",
        "cpu",
        "--json",
    ]
    arguments = ["spectrum", str(tmp_path / "last.pth.tar"), "--data", str(tmp_path / "images")]
    result = CliRunner().invoke(app, arguments + options, catch_exceptions=False)
    expected = F.cross_entropy(model(pixels), torch.tensor([0, 1])).item()
    assert json.loads(result.stdout)["loss"] == pytest.approx(expected)
    assert "2 classes matched in sorted order" in result.stderr
