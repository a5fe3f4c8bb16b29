from threading import Event

import pytest
import torch

from talweg.averaging.offload import OffloadWorker


def test_update_runs_in_the_background_on_the_values_at_submission():
    worker, weights, may_start, values = OffloadWorker(), torch.ones(1), Event(), []
    worker.submit([weights], lambda copies: may_start.wait(10) and values.append(copies[0].item()))
    weights.fill_(2)
    assert not values
    may_start.set()
    worker.wait()
    assert values == [1]


def test_exception_in_an_update_reaches_the_caller():
    worker = OffloadWorker()
    worker.submit([], lambda copies: copies[0])
    with pytest.raises(IndexError):
        worker.wait()
