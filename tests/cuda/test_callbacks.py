"""Both callbacks under both frameworks, in mixed precision on a GPU."""

import pytest
import torch
from torch.testing import assert_close

from talweg import SWA, load_run

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
    pytest.mark.filterwarnings("error::RuntimeWarning"),
]
DEVICE = "cuda"


@pytest.fixture(autouse=True)
def reset_accelerate():
    """Accelerate keeps the device and the precision in process-wide state."""
    state = pytest.importorskip("accelerate.state")
    state.AcceleratorState._reset_state(reset_partial_state=True)
    yield
    state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("framework_name", ["lightning", "trainer"])
def test_callbacks_average_and_measure_without_changing_training(
    framework_name, precision, tmp_path
):
    pytest.importorskip("lightning")
    from tests.integrations.frameworks import FRAMEWORKS, Regression, create_examples

    framework, examples = FRAMEWORKS[framework_name], create_examples(40)

    def train(name, *callbacks):
        model, updated_weights = Regression(lambda p: torch.optim.SGD(p, 0.05, 0.9)), []
        model.optimizer.register_step_post_hook(
            lambda *_: updated_weights.append(model.linear.weight.detach().to("cpu", copy=True))
        )
        options = {"accumulation": 2, "clip": 1.0, "precision": precision, "device": DEVICE}
        framework.train(tmp_path / name, model, examples, list(callbacks), **options)
        return model.linear.weight.detach().cpu(), torch.stack(updated_weights)

    averaging = framework.integration.AveragingCallback(SWA(1))
    tracking = framework.integration.TrackingCallback(every=5, run=tmp_path / "run")
    _, expected_weights = train("plain")
    average, updated_weights = train("tracked", averaging, tracking)
    assert torch.equal(updated_weights, expected_weights)
    # Under float16 the gradient scaler skips the first steps, which take no sample.
    assert averaging.averager.num_samples == len(updated_weights)
    assert_close(average, updated_weights.mean(0))

    run = load_run(tmp_path / "run")
    x = torch.stack([example["x"] for example in examples[:8]]).double()
    expected_sharpness = torch.linalg.eigvalsh(2 * x.T @ x / len(x))[-1].item()
    assert run.series("sharpness")[1][-1] == pytest.approx(expected_sharpness, rel=0.01)
    assert len(run.series("training_loss")[0]) == 20
    assert len(run.series("learning_rate_headroom")[0]) > 0
    assert run.series("training_gradient_norm")[1].max() < 1.001
    assert not run.events
