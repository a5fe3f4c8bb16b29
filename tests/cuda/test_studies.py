import dataclasses

import pytest
import torch
from torch import nn

from talweg.studies.data.cifar import create_cifar_task
from talweg.studies.study import Size, Trial
from talweg.studies.swa.backbone import create_sgd
from talweg.studies.task import create_minibatch_task
from talweg.studies.training import train
from tests.studies.synthetic_data import write_all_datasets

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def create_network():
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Tanh(), nn.Conv2d(8, 4, 1)),
        *(nn.Flatten(), nn.Dropout(), nn.Linear(4 * 6 * 6, 3)),
    )


def test_captured_training_equals_eager_training(tmp_path):
    trial, weights = Trial(0, Size(), tmp_path, "cuda", tmp_path), []
    torch.manual_seed(0)
    examples = torch.randn(40, 3, 8, 8).cuda(), torch.randint(3, (40,)).cuda()
    # Batches of 16, 16 and 8 need two graphs.
    task = create_minibatch_task(examples, examples, 16)
    for is_capturable in True, False:
        model = trial.create_model(create_network)
        variant = dataclasses.replace(task, is_capturable=is_capturable)
        train(trial, None, variant, model, create_sgd(model, 0.05), range(3))
        weights.append(model.state_dict())
    # The two may use different TF32 convolution algorithms.
    torch.testing.assert_close(*weights, rtol=0, atol=2e-3)


def test_augmentation_on_the_device_equals_augmentation_on_the_cpu(tmp_path):
    write_all_datasets(tmp_path)
    epochs = []
    for device in "cuda", "cpu":
        task = create_cifar_task(Trial(0, Size(), tmp_path, device, tmp_path), 10)
        torch.manual_seed(0)
        epochs.append(list(task.sample_epoch()))
    torch.testing.assert_close(*epochs, check_device=False)
