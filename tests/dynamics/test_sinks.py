import json
import struct

import pytest
import torch

from talweg import Tracker
from tests.dynamics.problems import Quadratic


def test_records_reach_tensorboard(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(tmp_path) as writer:
        tracker = Tracker(Quadratic(3 * torch.eye(2)).objective(), every=2, log_to=writer)
        for _ in range(4):
            tracker.step()
    events = EventAccumulator(str(tmp_path)).Reload().Scalars("talweg/sharpness")
    assert [(event.step, event.value) for event in events] == [(2, 3.0), (4, 3.0)]


def read_wandb_history(directory):
    """Parse an offline run's file: a 7-byte header, then blocks of 32 KiB in LevelDB's format."""
    from wandb.proto.wandb_internal_pb2 import Record

    (path,) = directory.glob("wandb/offline-run-*/*.wandb")
    data, offset, payload, rows = path.read_bytes(), 7, b"", []
    while offset + 7 <= len(data):
        _, size, chunk_type = struct.unpack_from("<IHB", data, offset)
        payload, offset = payload + data[offset + 7 : offset + 7 + size], offset + 7 + size
        if chunk_type in (1, 4):
            record, payload = Record.FromString(payload), b""
            items = record.history.item
            rows.append({i.key or i.nested_key[0]: json.loads(i.value_json) for i in items})
        if (padding := -offset % 32768) < 7:
            offset += padding
    return rows


@pytest.fixture
def wandb(monkeypatch, tmp_path):
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    import wandb

    yield wandb
    wandb.teardown()


@pytest.mark.parametrize("user_interval", [1, 4])
def test_wandb_keeps_every_value_of_both_the_user_and_the_tracker(wandb, tmp_path, user_interval):
    settings = wandb.Settings(x_disable_stats=True, x_disable_meta=True, console="off", silent=True)
    with wandb.init(dir=tmp_path, settings=settings) as run:
        tracker = Tracker(Quadratic(3 * torch.eye(2)).objective(), every=1, log_to=run)
        for step in range(1, 9):
            tracker.step()
            tracker.log(held_out_loss=step)
            if not step % user_interval:
                run.log({"accuracy": step}, step=step // user_interval)
    rows = read_wandb_history(tmp_path)
    accuracies = [(row["_step"], row["accuracy"]) for row in rows if "accuracy" in row]
    assert accuracies == [(i, i * user_interval) for i in range(1, 8 // user_interval + 1)]
    assert [row["talweg/step"] for row in rows if "talweg/sharpness" in row] == [*range(1, 9)]
    logged = [row for row in rows if "talweg/held_out_loss" in row]
    assert [(r["talweg/step"], r["talweg/held_out_loss"]) for r in logged] == [
        (i, i) for i in range(1, 9)
    ]
