"""Every private or version-dependent PyTorch call. Supports torch 2.11 and later."""

import functools
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._python_dispatch import TorchDispatchMode

from talweg._patching import patch_attribute

BatchNorm = _BatchNorm
weight_norm = torch._weight_norm
safe_softmax = torch._safe_softmax
foreach_copy = torch._foreach_copy_
run_fused_sgd = torch._fused_sgd_


def get_version(tensor: Tensor) -> int:
    """Return the count of in-place modifications, which inference tensors do not track."""
    return 0 if tensor.is_inference() else tensor._version


def get_view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def is_compiler_imported() -> bool:
    return "torch._dynamo" in sys.modules


def is_autocast_enabled() -> bool:
    return torch._C._is_any_autocast_enabled()


def disable_autocast() -> AbstractContextManager[None]:
    return torch._C._DisableAutocast()


def runs_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Return whether torch has wrapped this optimiser's `step` to call its hooks."""
    return getattr(type(optimizer).step, "hooked", False)


# Autograd


def run_engine(
    roots: Sequence[Any], cotangents: Sequence[Tensor], inputs: Sequence[Any], create_graph: bool
) -> Sequence[Tensor | None]:
    """`torch.autograd.grad` with `retain_graph` and `allow_unused`.

    The public function checks shapes symbolically, which imports SymPy and takes as long as a
    small model's whole HVP.
    """
    return torch.autograd.graph._engine_run_backward(
        tuple(roots),
        tuple(cotangents),
        True,
        create_graph,
        tuple(inputs),
        True,
        accumulate_grad=False,
    )


def get_sequence_number(node: Any) -> int:
    """Return a number that increases in the order in which graph nodes are created."""
    return node._sequence_nr()


def get_function_class(node: Any) -> Any:
    """Return the custom `autograd.Function` that created `node`, or None."""
    return getattr(node, "_forward_cls", None)


@functools.cache
def get_saved_tensor_names(node_class: type) -> list[str]:
    if hasattr(node_class, "saved_tensors"):
        return ["saved_tensors"]
    return [name.removeprefix("_raw") for name in dir(node_class) if name.startswith("_raw_saved_")]


_CHECKPOINT_GENERATOR = "_checkpoint_without_reentrant_generator" + "_impl" * (
    torch.__version__ >= "2.14"
)


@contextmanager
def disable_activation_checkpointing() -> Iterator[None]:
    checkpoint = torch.utils.checkpoint
    with (
        patch_attribute(checkpoint.CheckpointFunction, "apply", lambda run, _, *args: run(*args)),
        patch_attribute(checkpoint, _CHECKPOINT_GENERATOR, lambda *_, **__: iter([None])),
    ):
        yield


def use_non_reentrant_checkpointing() -> AbstractContextManager[None]:
    """The reentrant variant supports only `backward()`, which writes to `.grad`."""
    checkpoint = torch.utils.checkpoint

    def run_checkpoint(run: Callable[..., Any], _: bool, *args: Any) -> Any:
        return checkpoint.checkpoint(run, *args, use_reentrant=False)

    return patch_attribute(checkpoint.CheckpointFunction, "apply", run_checkpoint)


# Kernels


def compute_softmax_vjp(cotangent: Tensor, probabilities: Tensor, dim: int) -> Tensor:
    """Return p ⊙ (cotangent − Σ p ⊙ cotangent). The Jacobian is symmetric: this is the JVP too."""
    return torch._softmax_backward_data(cotangent, probabilities, dim, probabilities.dtype)


def compute_norms(tensors: list[Tensor], dtype: torch.dtype, order: int = 2) -> Tensor:
    """Return the norm of each tensor, in one kernel launch on a GPU."""
    return torch.stack(list(torch._foreach_norm(tensors, order, dtype=dtype)))


HAS_ONEDNN_LINEAR = hasattr(torch.ops.mkldnn, "_linear_pointwise")


def run_onednn_linear(input: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(input, weight, None, "none", [], "")


# The original passes itself to an active TorchFunctionMode as one call. This copy does not.
run_multi_head_attention = types.FunctionType(
    F.multi_head_attention_forward.__code__,
    {**vars(F), "has_torch_function": lambda _: False},
    argdefs=F.multi_head_attention_forward.__defaults__,
)


def abort_cuda_capture(device_index: int, pool: Any) -> None:
    """Stop routing allocations to `pool`, which a failed `capture_end` may leave undone."""
    with suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(device_index, pool)
        torch._C._cuda_releasePool(device_index, pool)


# FSDP2


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def is_fsdp_reducing_gradients(module: Any) -> bool:
    """Return False while `set_requires_gradient_sync(False)` accumulates unsharded gradients."""
    state = module._get_fsdp_state()
    # Later versions have several parameter groups for each module.
    groups = getattr(state, "_fsdp_param_groups", None)
    groups = [state._fsdp_param_group] if groups is None else groups
    return all(group is None or group.reduce_grads for group in groups)


# Operator overloads


class EagerDispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """The default imports the compiler, which takes a second."""
        return False


def is_mutating_operator(operator: Any) -> bool:
    return operator._schema.is_mutable


def get_operator_kernel(operator: Any) -> Callable[..., Any]:
    return operator._op


@functools.cache
def find_out_variant(operator: Any) -> tuple[Any, str] | None:
    """Return the overload that writes into a given tensor, and the name of that argument."""
    expected = [(argument.name, argument.type) for argument in operator._schema.arguments]
    for name in operator.overloadpacket.overloads():
        variant = getattr(operator.overloadpacket, name)
        *inputs, last = variant._schema.arguments
        if last.is_out and [(argument.name, argument.type) for argument in inputs] == expected:
            return variant, last.name
    return None


def get_mixed_precision_policy(fsdp_module: Any) -> Any:
    return fsdp_module._get_fsdp_state()._mp_policy
