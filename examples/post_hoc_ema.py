"""A diffusion model of eight Gaussians on a circle, whose EMA length is chosen after training."""

import torch
import torch.nn.functional as F
from torch import nn

import talweg

STEP_COUNT = 1000
DIRECTORY = "runs/diffusion"


def create_batch(size):
    """Return noisy points with their noise levels, and the velocity that removes the noise."""
    angles = torch.randint(8, (size,)) * torch.pi / 4
    points = 2 * torch.stack([angles.cos(), angles.sin()], 1) + 0.05 * torch.randn(size, 2)
    noise, levels = torch.randn(size, 2), torch.rand(size, 1)
    return torch.cat([points.lerp(noise, levels), levels], 1), points - noise


@torch.no_grad()
def measure_sample_error(model):
    """Generate points in 50 Euler steps, and return their mean distance to the nearest mode."""
    points = torch.randn(2000, 2, generator=torch.Generator().manual_seed(1))
    for level in torch.linspace(1, 0.02, 50):
        points += 0.02 * model(torch.cat([points, level.expand(len(points), 1)], 1))
    angles = torch.arange(8) * torch.pi / 4
    modes = 2 * torch.stack([angles.cos(), angles.sin()], 1)
    return torch.cdist(points, modes).amin(1).mean().item()


torch.manual_seed(0)
hidden_layers = (layer for _ in range(2) for layer in (nn.Linear(64, 64), nn.SiLU()))
model = nn.Sequential(nn.Linear(3, 64), nn.SiLU(), *hidden_layers, nn.Linear(64, 2))
optimizer = torch.optim.Adam(model.parameters(), lr=2e-2)
averager = talweg.Averager(
    model, talweg.PowerEMA(), snapshot_directory=f"{DIRECTORY}/snapshots", snapshot_every=25
)
for _ in range(STEP_COUNT):
    inputs, targets = create_batch(256)
    F.mse_loss(model(inputs), targets).backward()
    optimizer.step()
    optimizer.zero_grad()
    averager.step()

live_error, errors = measure_sample_error(model), {}
print(f"Last weights: sample error {live_error:.3f}")
for relative_std in (0.02, 0.05, 0.1, 0.15, 0.25):
    model.load_state_dict(
        talweg.reconstruct_ema(f"{DIRECTORY}/snapshots", relative_std).state_dict()
    )
    errors[relative_std] = measure_sample_error(model)
    print(f"relative_std {relative_std}: sample error {errors[relative_std]:.3f}")

best, out = min(errors, key=errors.get), f"{DIRECTORY}/ema.safetensors"
print(talweg.reconstruct_ema(f"{DIRECTORY}/snapshots", best, out=out, force=True))
