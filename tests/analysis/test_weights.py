import copy

import pytest
import torch
from torch.testing import assert_close

from talweg import advise, rank
from talweg.analysis import weights
from talweg.analysis.advice import loading
from tests.analysis.advice.runs import create_regression_objective, sample_linear_states
from tests.storage.checkpoints.formats import save_run


@pytest.fixture(autouse=True)
def disable_checkpoint_cache(monkeypatch):
    monkeypatch.setattr(loading, "_MAX_CACHED_BYTES", 0)


@pytest.mark.parametrize("as_source", [lambda model: model, lambda model: model.state_dict()])
def test_the_objectives_own_model_can_be_one_of_the_checkpoints(as_source):
    objective, states = create_regression_objective(), sample_linear_states([1, 0, 0])
    objective.model.load_state_dict(states[-1])
    sources = [*states[:-1], as_source(objective.model)]
    expected, actual = (advise(objective, s, explain=False) for s in (states, sources))
    assert actual.candidates == expected.candidates
    assert rank(objective, sources, steps=0) == rank(objective, states, steps=0)


@pytest.mark.parametrize("index", [0, -1])
def test_the_model_is_restored_and_copied_only_if_no_file_has_its_weights(
    tmp_path, monkeypatch, index
):
    objective, states = create_regression_objective(), sample_linear_states([0, 0, 0])
    save_run(tmp_path, states)
    objective.model.load_state_dict(states[index])
    before, copied, preserve = copy.deepcopy(states[index]), [], weights.preserve_weights
    monkeypatch.setattr(weights, "preserve_weights", lambda m: copied.append(m) or preserve(m))

    def interrupt(completed, total):
        if not torch.equal(objective.model.weight, before["weight"]):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        advise(objective, tmp_path, progress=interrupt)
    assert_close(dict(objective.model.state_dict()), before, rtol=0, atol=0)
    assert len(copied) == (index == 0)
