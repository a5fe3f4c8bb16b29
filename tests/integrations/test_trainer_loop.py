"""The callbacks against the Transformers Trainer's loss, optimizers and lifecycle."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from transformers import LlamaConfig, LlamaForCausalLM, TrainerCallback, default_data_collator

from talweg import EMA, SWA, InputError, Objective, load_run
from talweg.integrations.transformers import AveragingCallback, TrackingCallback
from tests.averaging.training import assert_identical, clone_state
from tests.integrations.optimizers import ScheduleFreeSGD
from tests.integrations.trainer_runs import (
    WeightRecorder,
    compute_mean,
    create_bert,
    create_sentences,
    create_trainer,
    get_logged_values,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def create_llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=12, num_hidden_layers=1, **sizes))


def create_documents():
    """Examples whose numbers of labelled tokens differ."""
    documents = [example["input_ids"] for example in create_sentences()]
    return [
        {"input_ids": tokens, "labels": tokens.masked_fill(torch.arange(6) <= index % 5, -100)}
        for index, tokens in enumerate(documents)
    ]


def compute_token_loss(outputs, labels, num_items_in_batch):
    logits, targets = outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
    return F.cross_entropy(logits, targets, reduction="sum") / num_items_in_batch


def test_compute_loss_func_receives_the_number_of_items(tmp_path):
    documents = create_documents()
    batches = [default_data_collator(documents[:1]), default_data_collator(documents[1:9])]
    callback = TrackingCallback(batches, every=1)
    trainer = create_trainer(tmp_path, callback, model=create_llama(), data=documents, max_steps=1)
    trainer.compute_loss_func = compute_token_loss
    trainer.train()
    expected = trainer.model(**default_data_collator(documents[:9])).loss.item()
    assert get_logged_values(trainer, "curvature/loss") == {1: pytest.approx(expected)}


def test_a_tuple_output_has_its_loss_first(tmp_path):
    model, callback = create_bert(), TrackingCallback(every=1)
    model.config.return_dict = False
    trainer = create_trainer(tmp_path, callback, model=model, max_steps=1)
    trainer.train()
    objective = callback.tracker.objective
    model.config.return_dict = True
    expected = Objective(model, objective.batches, mode="train").value()
    assert get_logged_values(trainer, "curvature/loss") == {1: pytest.approx(expected)}


def test_measurements_do_not_log_from_an_overridden_compute_loss(tmp_path):
    trainer = create_trainer(tmp_path, TrackingCallback(every=1), max_steps=1)

    def compute_loss(model, inputs, num_items_in_batch=None):
        trainer.log({"calls": 1})
        return 2 * model(**inputs).loss

    trainer.compute_loss = compute_loss
    trainer.train()
    assert sum("calls" in entry for entry in trainer.state.log_history) == 2
    assert get_logged_values(trainer, "curvature/loss")[1] > 1


def test_a_short_last_window_logs_the_trainers_loss(tmp_path):
    callback = TrackingCallback(every=100, run=tmp_path / "run")
    options = {"gradient_accumulation_steps": 3, "max_steps": 4, "logging_steps": 1}
    trainer = create_trainer(
        tmp_path, callback, model=create_llama(), data=create_documents(), **options
    )
    trainer.train()
    expected = list(get_logged_values(trainer, "loss").values())
    assert load_run(tmp_path / "run")["training_loss"] == pytest.approx(expected, abs=1e-4)


def test_a_schedule_free_optimizer_switches_the_live_weights_and_never_the_average(tmp_path):
    def train(*callbacks):
        trainer = create_trainer(
            tmp_path, *callbacks, max_steps=3, eval_strategy="steps", eval_steps=2
        )
        trainer.optimizer = ScheduleFreeSGD(trainer.model.parameters())
        trainer.train()
        trainer.evaluate()
        return trainer.model

    recorder, callback = WeightRecorder(), AveragingCallback(SWA(1))
    expected, model = train(), train(recorder, callback)
    assert_close(clone_state(model), compute_mean(recorder.weights))
    callback.averager.restore()
    assert_identical(clone_state(model), clone_state(expected))


def test_a_schedule_free_run_resumes_on_the_trainer_that_finished_it(tmp_path):
    options = {"max_steps": 4, "save_steps": 2, "lr_scheduler_type": "constant"}
    trainer = create_trainer(tmp_path, AveragingCallback(SWA(1)), **options)
    trainer.optimizer = ScheduleFreeSGD(trainer.model.parameters())
    trainer.train()
    trainer.evaluate()
    expected = clone_state(trainer.model)
    trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert_identical(clone_state(trainer.model), expected)


def test_resuming_a_finished_run_gives_the_average(tmp_path):
    first, second = (create_trainer(tmp_path, AveragingCallback(SWA()), max_steps=4) for _ in "12")
    first.train()
    second.train(resume_from_checkpoint=True)
    assert_identical(clone_state(second.model), clone_state(first.model))


@pytest.mark.parametrize("raises", [False, True])
def test_train_leaves_no_override_on_the_trainer(raises, tmp_path):
    class Interrupt(TrainerCallback):
        def on_step_end(self, *_, **__):
            if raises:
                raise KeyboardInterrupt

    callbacks = AveragingCallback(EMA(0.5)), TrackingCallback(every=100), Interrupt()
    trainer = create_trainer(tmp_path, *callbacks, max_steps=1)
    trainer.evaluate = user_override = lambda: {}
    with pytest.raises(KeyboardInterrupt) if raises else torch.enable_grad():
        trainer.train()
    assert vars(trainer).pop("evaluate") is user_override
    for owner in (trainer, trainer.accelerator):
        assert not [name for name in vars(owner) if callable(getattr(type(owner), name, None))]
    assert not [name for name in vars(trainer) if "talweg" in name]


def test_two_averaging_callbacks_are_refused(tmp_path):
    trainer = create_trainer(tmp_path, AveragingCallback(EMA(0.5)), AveragingCallback(SWA()))
    with pytest.raises(InputError, match="list of rules"):
        trainer.train()
