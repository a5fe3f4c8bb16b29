import runpy
from pathlib import Path

import pandas
import pytest
from accelerate.state import AcceleratorState, GradientState
from safetensors.torch import load_file
from torch.testing import assert_close

import talweg

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Both frameworks leave settings behind in the process.
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")
    AcceleratorState._reset_state(reset_partial_state=True)
    yield lambda name: runpy.run_path(str(EXAMPLES / name))
    GradientState._reset_state()


def test_lightning(run_example):
    trainer = run_example("with_lightning.py")["trainer"]
    assert trainer.callback_metrics["accuracy"] > 0.8
    logged = pandas.read_csv(Path(trainer.logger.log_dir, "metrics.csv"))
    assert logged["curvature/sharpness"].count() == 6
    assert logged["averaging/restarted"].sum() == 2


def test_trainer_with_a_pretrained_model_and_lora(run_example):
    names = run_example("with_trainer.py")
    trainer, model = names["trainer"], names["model"]
    assert trainer.state.log_history[-1]["eval_loss"] < 0.5
    assert sum("curvature/sharpness" in entry for entry in trainer.state.log_history) == 2
    average = trainer.pop_callback(names["AveragingCallback"]).averager.average()
    assert list(average) == [name for name, p in model.named_parameters() if p.requires_grad]
    saved = load_file("runs/trainer/average/adapter_model.safetensors")
    name = next(name for name in saved if "lora_B" in name)
    assert_close(saved[name], average[name.replace("lora_B", "lora_B.default")])


def test_accelerate(run_example):
    names = run_example("with_accelerate.py")
    assert names["average_loss"] < names["live_loss"]
    assert names["averager"].steps == 240
    assert len(talweg.load_run("runs/accelerate").series("sharpness")[0]) == 6
    assert (
        load_file("runs/accelerate/average.safetensors").keys()
        == names["model"].state_dict().keys()
    )
