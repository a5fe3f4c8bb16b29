import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import (
    BertForSequenceClassification,
    EarlyStoppingCallback,
    ResNetConfig,
    ResNetForImageClassification,
    TrainerCallback,
    default_data_collator,
)

from talweg import EMA, PSWA, SWA, Hessian, InputError, Objective, Window, eigenpairs, load_run
from talweg.integrations.transformers import AveragingCallback, TrackingCallback, load_average
from tests.averaging.training import (
    assert_identical,
    clone_state,
    compute_reference_statistics,
    get_statistics,
)
from tests.integrations.trainer_runs import (
    WeightRecorder,
    compute_mean,
    create_bert,
    create_sentences,
    create_trainer,
    get_logged_values,
)


def compute_loss(weights, seed):
    model = create_bert()
    model.load_state_dict(weights)
    return Objective(model, [default_data_collator(create_sentences(seed))]).value()


def test_every_evaluation_sees_the_average_and_checkpoints_hold_the_live_weights(tmp_path):
    history, sets = WeightRecorder(), {"a": create_sentences(1), "b": create_sentences(2)}
    options = {"evaluation": sets, "eval_strategy": "steps", "eval_steps": 5}
    trainer = create_trainer(tmp_path, AveragingCallback(SWA(0.3)), history, **options)
    trainer.train()
    for step in (5, 10):
        average = compute_mean(history.weights[2:step])
        assert get_logged_values(trainer, "eval_a_loss")[step] == pytest.approx(
            compute_loss(average, 1)
        )
        assert get_logged_values(trainer, "eval_b_loss")[step] == pytest.approx(
            compute_loss(average, 2)
        )
        saved = BertForSequenceClassification.from_pretrained(tmp_path / f"checkpoint-{step}")
        assert_identical(clone_state(saved), history.weights[step - 1])
        load_average(saved, tmp_path / f"checkpoint-{step}")
        assert_close(clone_state(saved), average)
    trainer.save_model(tmp_path / "final")
    assert_close(load_file(tmp_path / "final" / "model.safetensors"), average)
    with pytest.raises(InputError, match="has no talweg-averaging"):
        load_average(saved, tmp_path / "final")


@pytest.mark.parametrize("rule", [SWA(0.2, 2), EMA(0.8), Window(7), PSWA(1, 3)], ids=str)
def test_a_run_resumed_from_a_moved_checkpoint_equals_the_uninterrupted_one(rule, tmp_path):
    uninterrupted = create_trainer(tmp_path / "first", AveragingCallback(rule))
    uninterrupted.train()
    moved = shutil.move(tmp_path / "first" / "checkpoint-5", tmp_path / "elsewhere")
    resumed = create_trainer(tmp_path / "second", restore_callback_states_from_checkpoint=True)
    resumed.add_callback(AveragingCallback(rule))
    resumed.train(resume_from_checkpoint=str(moved))
    assert_identical(clone_state(resumed.model), clone_state(uninterrupted.model))


def test_a_restart_moves_the_live_weights_and_clears_momentum(tmp_path):
    before, after = WeightRecorder(), WeightRecorder()
    callback = AveragingCallback(PSWA(6, 4))
    trainer = create_trainer(tmp_path, before, callback, after)
    trainer.train()
    assert_close(after.weights[9], compute_mean(before.weights[5:]))
    assert not any(state["exp_avg"].any() for state in trainer.optimizer.state.values())
    assert get_logged_values(trainer, "averaging/restarted") == {10: 1}


@pytest.mark.parametrize("lora", [False, True])
def test_the_best_model_at_the_end_is_the_best_checkpoints_average(lora, tmp_path):
    config = LoraConfig(task_type="SEQ_CLS", r=2)
    trainer = create_trainer(
        tmp_path,
        AveragingCallback(EMA(0.8)),
        EarlyStoppingCallback(2),
        model=get_peft_model(create_bert(), config) if lora else create_bert(),
        eval_strategy="steps",
        eval_steps=2,
        save_steps=2,
        save_total_limit=1,
        load_best_model_at_end=True,
        metric_for_best_model="step_two",
    )
    scores = iter([1, 0, 0, 0])
    trainer.compute_metrics = lambda _: {"step_two": next(scores)}
    trainer.train()
    losses = get_logged_values(trainer, "eval_loss")
    assert list(losses) == [2, 4, 6]
    assert trainer.evaluate()["eval_loss"] == losses[2]


def test_tracking_reaches_the_loggers_resumes_and_does_not_change_training(tmp_path):
    class Logger(TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            logged_steps.extend([state.global_step] * ("curvature/sharpness" in logs))

    options, logged_steps = {"bf16": True, "logging_steps": 5, "lr_scheduler_type": "constant"}, []
    plain = create_trainer(tmp_path / "plain", **options)
    plain.train()
    callback = TrackingCallback(every=5)
    tracked = create_trainer(tmp_path, callback, Logger(), **options)
    tracked.train()
    assert_identical(clone_state(tracked.model), clone_state(plain.model))
    assert get_logged_values(tracked, "loss") == get_logged_values(plain, "loss")
    assert logged_steps == [5, 10]
    model = create_bert()
    model.load_state_dict(tracked.model.state_dict())
    hessian = Hessian(callback.tracker.objective.replace(model=model))
    expected = eigenpairs(hessian, top=1).values[0].item()
    assert get_logged_values(tracked, "curvature/sharpness")[10] == pytest.approx(
        expected, rel=0.01
    )

    callback = TrackingCallback(every=5)
    resumed = create_trainer(tmp_path, callback, **options)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-5"))
    assert callback.tracker.steps == 10
    assert get_logged_values(resumed, "curvature/sharpness")[10] == pytest.approx(
        expected, rel=0.01
    )


def test_the_tracked_loss_is_the_trainers_own(tmp_path):
    callback = TrackingCallback(every=100)
    trainer = create_trainer(tmp_path, callback, max_steps=1)
    trainer.compute_loss_func = lambda output, labels, **_: 7 + 0 * output.logits.sum()
    trainer.train()
    assert callback.tracker.objective.value() == 7


def test_batchnorm_is_refreshed_from_the_training_data(tmp_path):
    torch.manual_seed(0)
    config = ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic")
    model, images = ResNetForImageClassification(config), torch.randn(18, 3, 8, 8)
    data = [{"pixel_values": image, "labels": n % 2} for n, image in enumerate(images)]
    create_trainer(tmp_path, AveragingCallback(SWA(0.5)), model=model, data=data).train()
    assert_close(get_statistics(model), compute_reference_statistics(model, images))


def test_a_run_log_has_each_steps_training_loss(tmp_path):
    callback = TrackingCallback(every=100, run=tmp_path / "run")
    trainer = create_trainer(tmp_path, callback, logging_steps=1)
    trainer.train()
    expected = list(get_logged_values(trainer, "loss").values())
    assert load_run(tmp_path / "run")["training_loss"] == pytest.approx(expected, abs=1e-4)
