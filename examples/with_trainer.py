"""An EMA of a LoRA adapter, and its curvature, under the Transformers Trainer.

It downloads a small encoder (90 MB), and fine-tunes it for sentiment classification.
"""

from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
    set_seed,
)

import talweg
from talweg.integrations.transformers import AveragingCallback, TrackingCallback

MODEL_NAME = "sentence-transformers/all-MiniLM-L6-v2"
WORDS = [["dull", "awful", "clumsy", "tedious"], ["superb", "lovely", "clever", "moving"]]

set_seed(0)
tokenizer = AutoTokenizer.from_pretrained(MODEL_NAME)
encoder = AutoModelForSequenceClassification.from_pretrained(MODEL_NAME, num_labels=2)
model = get_peft_model(encoder, LoraConfig(task_type="SEQ_CLS", r=4))


def create_reviews(*subjects):
    return [
        {**tokenizer(f"The {subject} was {word}."), "label": label}
        for subject in subjects
        for label, words in enumerate(WORDS)
        for word in words
    ]


trainer = Trainer(
    model,
    TrainingArguments("runs/trainer", max_steps=24, learning_rate=5e-3, logging_steps=8),
    train_dataset=create_reviews("film", "book", "play", "song"),
    eval_dataset=create_reviews("concert"),
    processing_class=tokenizer,
    callbacks=[AveragingCallback(talweg.EMA(half_life=4)), TrackingCallback(every=12)],
)
trainer.train()
print(f"Held-out loss of the average: {trainer.evaluate()['eval_loss']:.3f}")
trainer.save_model("runs/trainer/average")
