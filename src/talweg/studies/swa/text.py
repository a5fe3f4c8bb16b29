"""SGD against SWA for RoBERTa on MRPC."""

from torch.optim import SGD

import talweg
from talweg.studies.data.mrpc import create_mrpc_task
from talweg.studies.study import Outcome, Study, Trial
from talweg.studies.swa.comparison import compare_with_swa

EPOCH_COUNT, SWA_START_EPOCH = 50, 45


def _run_mrpc(trial: Trial) -> Outcome:
    from transformers import AutoModelForSequenceClassification as Classifier
    from transformers import AutoTokenizer

    name = trial.size.pretrained or "FacebookAI/roberta-base"
    task = create_mrpc_task(trial, AutoTokenizer.from_pretrained(name))
    model = trial.create_model(lambda: Classifier.from_pretrained(name, num_labels=2))
    optimizer = SGD(model.parameters(), 1e-4, 0.9, weight_decay=0.01)
    step_count = trial.size.scale_epochs(EPOCH_COUNT) * task.steps_per_epoch
    return compare_with_swa(
        trial,
        task,
        model,
        optimizer,
        epoch_count=EPOCH_COUNT,
        swa_start_epoch=SWA_START_EPOCH,
        swa_learning_rates=(5e-5, 5e-6),
        scheduler=talweg.BackboneLR(optimizer, step_count, hold=0.4, until=0.8),
    )


STUDIES = {
    "mrpc": Study(
        "SGD and SWA for RoBERTa on MRPC",
        {"RoBERTa": _run_mrpc},
        {"RoBERTa": {"SGD": 87.98, "SWA": 87.50}},
    ),
}
