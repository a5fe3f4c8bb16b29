"""The forward and backward pass of a training step, run eagerly or replayed as a CUDA graph."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from talweg.objective.batches import run_model
from talweg.studies.study import Trial
from talweg.studies.task import Task, TensorPair

GradientFunction = Callable[[Any], Tensor]
_WARMUP_STEPS = 2


def create_gradient_function(trial: Trial, task: Task, model: nn.Module) -> GradientFunction:
    """Return a function that sets each parameter's `.grad` for a batch, and returns the loss."""
    device_type, parameters = torch.device(trial.device).type, list(model.parameters())

    def compute_gradients(batch: Any) -> Tensor:
        for parameter in parameters:
            parameter.grad = None
        # A CUDA graph cannot capture autocast's cache of cast weights.
        with torch.autocast(device_type, torch.bfloat16, trial.size.bfloat16, cache_enabled=False):
            loss = F.cross_entropy(*run_model(model, batch, task.forward))
        (loss + vars(model).pop("auxiliary_loss", 0)).backward()
        return loss.detach()

    if trial.uses_cuda and task.is_capturable:
        return _CapturedGradientFunction(model, compute_gradients)
    return compute_gradients


@dataclass(frozen=True)
class _Capture:
    graph: torch.cuda.CUDAGraph
    batch: list[Tensor]
    loss: Tensor
    gradients: list[Tensor | None]


class _CapturedGradientFunction:
    """Keeps one CUDA graph per batch size. At CIFAR's sizes an eager step is launch-bound."""

    def __init__(self, model: nn.Module, compute_gradients: GradientFunction) -> None:
        self._model, self._compute_gradients = model, compute_gradients
        self._captures: dict[int, _Capture] = {}
        self._last_capture: _Capture | None = None

    def __call__(self, batch: TensorPair) -> Tensor:
        batch_size = len(batch[0])
        if batch_size not in self._captures:
            with torch.cuda.device(batch[0].device):
                self._captures[batch_size] = self._capture(batch)
        capture = self._captures[batch_size]
        if capture is not self._last_capture:
            self._last_capture = capture
            for parameter, grad in zip(self._model.parameters(), capture.gradients, strict=True):
                parameter.grad = grad
        for static_tensor, tensor in zip(capture.batch, batch, strict=True):
            static_tensor.copy_(tensor)
        capture.graph.replay()
        return capture.loss

    def _capture(self, batch: TensorPair) -> _Capture:
        static_batch = [tensor.clone() for tensor in batch]
        saved_buffers = [buffer.clone() for buffer in self._model.buffers()]
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        # Warm-up must not advance the dropout generator or the BatchNorm statistics.
        with (
            torch.random.fork_rng(devices=[batch[0].device]),
            torch.backends.cudnn.flags(enabled=True, benchmark=True),
        ):
            with torch.cuda.stream(stream):
                for _ in range(_WARMUP_STEPS):
                    self._compute_gradients(static_batch)
            with torch.cuda.graph(graph, stream=stream):
                loss = self._compute_gradients(static_batch)
        for buffer, saved_buffer in zip(self._model.buffers(), saved_buffers, strict=True):
            buffer.copy_(saved_buffer)
        gradients = [parameter.grad for parameter in self._model.parameters()]
        return _Capture(graph, static_batch, loss, gradients)
