import runpy
from pathlib import Path

from safetensors.torch import load_file

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_mean_teacher_beats_supervised_training():
    namespace = runpy.run_path(str(EXAMPLES / "mean_teacher.py"))
    assert namespace["teacher_accuracy"] > namespace["supervised_accuracy"] + 0.03


def test_post_hoc_ema_beats_the_last_weights(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = runpy.run_path(str(EXAMPLES / "post_hoc_ema.py"))
    namespace["model"].load_state_dict(load_file(namespace["out"]))
    assert namespace["measure_sample_error"](namespace["model"]) < namespace["live_error"]
