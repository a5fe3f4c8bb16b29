"""A tiny BERT under the Transformers Trainer."""

import torch
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)


def create_bert():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "max_position_embeddings": 8}
    config = BertConfig(vocab_size=12, num_hidden_layers=1, num_attention_heads=2, **sizes)
    return BertForSequenceClassification(config)


def create_sentences(seed=0):
    tokens = torch.randint(12, (32, 6), generator=torch.Generator().manual_seed(seed))
    return [{"input_ids": row, "labels": row[0] % 2} for row in tokens]


def create_trainer(directory, *callbacks, model=None, data=None, evaluation=None, **options):
    defaults = {
        "max_steps": 10,
        "learning_rate": 0.03,
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "save_steps": 5,
        "use_cpu": True,
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    return Trainer(
        model or create_bert(),
        TrainingArguments(str(directory), **defaults | options),
        train_dataset=data or create_sentences(),
        eval_dataset=evaluation or create_sentences(1),
        callbacks=list(callbacks),
    )


class WeightRecorder(TrainerCallback):
    """The parameters after each step."""

    def __init__(self):
        self.weights = []

    def on_step_end(self, args, state, control, model, **_):
        self.weights.append({name: p.detach().clone() for name, p in model.named_parameters()})


def get_logged_values(trainer, name):
    return {entry["step"]: entry[name] for entry in trainer.state.log_history if name in entry}


def compute_mean(weights):
    return {name: torch.stack([state[name] for state in weights]).mean(0) for name in weights[0]}
