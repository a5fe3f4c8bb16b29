"""Mean teacher (Tarvainen and Valpola 2017): two moons, from 3 labelled points in each."""

import torch
import torch.nn.functional as F
from torch import nn

import talweg

STEP_COUNT = 500


def create_moons(positions):
    """Return points on alternating moons, at `positions` from 0 to 1, and their labels."""
    labels, angles = torch.arange(len(positions)) % 2, torch.pi * positions
    upper = torch.stack([angles.cos(), angles.sin()], 1)
    points = torch.where(labels[:, None] == 0, upper, torch.tensor([1, 0.5]) - upper)
    return 2 * points + 0.1 * torch.randn_like(points), labels


def augment(points):
    return points + 0.25 * torch.randn_like(points)


def train_teacher(consistency_weight):
    torch.manual_seed(0)
    labelled, labels = create_moons(torch.tensor([0.2, 0.2, 0.5, 0.5, 0.8, 0.8]))
    student = nn.Sequential(
        nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2)
    )
    optimizer = torch.optim.Adam(student.parameters(), lr=1e-2)
    # The decay is a function of the step: short while the student improves fast, then longer.
    averager = talweg.Averager(student, talweg.EMA(lambda step: min(1 - 1 / step, 0.95)))
    teacher = averager.module

    for step in range(STEP_COUNT):
        unlabelled, _ = create_moons(torch.rand(128))
        targets = teacher(unlabelled).softmax(1)
        consistency = F.mse_loss(student(augment(unlabelled)).softmax(1), targets)
        loss = F.cross_entropy(student(augment(labelled)), labels)
        (loss + consistency_weight * step / STEP_COUNT * consistency).backward()
        optimizer.step()
        optimizer.zero_grad()
        averager.step()
    return teacher


def measure_accuracy(model):
    points, labels = create_moons(torch.rand(2000))
    return (model(points).argmax(1) == labels).float().mean().item()


supervised_accuracy = measure_accuracy(train_teacher(consistency_weight=0))
teacher_accuracy = measure_accuracy(train_teacher(consistency_weight=20))
print(
    f"Accuracy: {supervised_accuracy:.1%} from labels alone, {teacher_accuracy:.1%} with a teacher"
)
