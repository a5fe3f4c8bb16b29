"""Model wrappers, training modes and compilation during a measurement."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Literal

import torch
from torch import nn

from talweg._torch_compat import is_compiler_imported

Mode = Literal["eval", "train"]


def unwrap_model(model: nn.Module) -> nn.Module:
    """Return the plain model inside DistributedDataParallel, DataParallel or torch.compile."""
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrap_model(model.module)
    compiled = model._modules.get("_orig_mod") if "_orig_mod" in model._modules else None
    return model if compiled is None else unwrap_model(compiled)


@contextmanager
def preserve_training_modes(model: nn.Module, mode: Mode | None = None) -> Iterator[None]:
    """Restore each module's training flag on exit. `mode` holds meanwhile.

    A model that is already training keeps the layers that its owner has put in eval mode.
    """
    flags = [(module, module.training) for module in model.modules()]
    must_call_train = mode == "train" and not model.training
    try:
        if must_call_train:
            model.train()
        elif mode == "eval":
            # Not by eval(): some layers override it to merge weights, which rounds them.
            for module, is_training in flags:
                if is_training:
                    module.training = False
        yield
    finally:
        if must_call_train:
            model.train(False)
        for module, flag in flags:
            if module.training != flag:
                module.training = flag


@contextmanager
def disable_compilation() -> Iterator[None]:
    """Run compiled submodules eagerly: they have no second derivative, and would recompile."""
    with ExitStack() as stack:
        # Nothing is compiled unless the compiler was imported, and importing it takes a second.
        if is_compiler_imported():
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield
