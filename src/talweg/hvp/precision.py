"""The arithmetic precisions of an HVP, and the global flags that select them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Literal

import torch

from talweg._patching import patch_attribute
from talweg._torch_compat import disable_autocast

Precision = Literal["highest", "tf32", "bfloat16"]

# Typical ‖H̃v − Hv‖ / ‖Hv‖.
RELATIVE_ERRORS: dict[Precision, float] = {"highest": 0.0, "tf32": 1e-3, "bfloat16": 1e-2}


def has_tensor_cores(device: torch.device) -> bool:
    """Return whether `device` multiplies faster in TF32 and bfloat16 than in float32."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


@contextmanager
def use_precision(precision: Precision) -> Iterator[None]:
    """Enable gradients, disable autocast, and allow TF32 unless `precision` is "highest"."""
    backends: Any = torch.backends
    allow_tf32 = precision != "highest"
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(disable_autocast())
        flags = dict.fromkeys((backends.mkldnn.matmul, backends.mkldnn.conv), "ieee")
        if torch.cuda.is_initialized():
            cuda_kernels = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn
            flags |= dict.fromkeys(cuda_kernels, "tf32" if allow_tf32 else "ieee")
        previous = {kernels: kernels.fp32_precision for kernels in flags}
        if any(previous[kernels].replace("none", "ieee") != flags[kernels] for kernels in flags):
            for kernels, value in previous.items():
                stack.callback(setattr, kernels, "fp32_precision", value)
            if torch.cuda.is_initialized():
                _set_legacy_flags(stack, allow_tf32)
            for kernels, value in flags.items():
                kernels.fp32_precision = value
        yield


def _set_legacy_flags(stack: ExitStack, allow_tf32: bool) -> None:
    """Reading `allow_tf32` raises if `fp32_precision` disagrees with it, so both are set."""
    # If the caller's own flags disagree, they cannot be read, and are left as they are.
    with suppress(RuntimeError):
        stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("high" if allow_tf32 else "highest")
    with suppress(RuntimeError):
        stack.enter_context(patch_attribute(torch.backends.cudnn, "allow_tf32", allow_tf32))
