"""Forward passes for verification, whose results are comparable between batch sizes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from talweg._patching import patch_item

_DROPOUT_FUNCTIONS = frozenset(
    {
        *(F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, torch.dropout),
        *(F.alpha_dropout, F.feature_alpha_dropout),
        *(F.scaled_dot_product_attention, F.multi_head_attention_forward),
        *(torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu),
    }
)
_SAMPLER_NAMES = frozenset(
    {"rand", "rand_like", "randn", "randn_like", "uniform_", "normal_", "bernoulli", "bernoulli_"}
)
# High enough that stochastic depth and LayerDrop keep every layer.
_CONSTANT_SAMPLE = 0.9
_ROUTING_NAMES = frozenset(
    {"topk", "nonzero", "argwhere", "sort", "argsort", "cumsum", "bincount", "masked_select"}
)
_ROUNDING_TOLERANCES = {
    torch.float64: 1e-11,
    torch.float32: 1e-5,
    torch.float16: 2e-3,
    torch.bfloat16: 5e-3,
}
_TF32_TOLERANCE = 3e-4
_PERTURBATION_SCALE = 0.05


class ProbeMode(TorchFunctionMode):
    """Records the precision and the operations that can couple examples.

    With `deterministic`, it also disables dropout and makes random samples constant, because
    their values depend on the shape of the batch.
    """

    def __init__(self, *, deterministic: bool) -> None:
        super().__init__()
        self._deterministic = deterministic
        self.tolerance = min(_ROUNDING_TOLERANCES.values())
        """The relative difference between two losses that rounding can explain."""
        self.has_routing = False
        self.has_batch_statistics = False

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name in _ROUTING_NAMES or (name == "where" and len(args) + len(kwargs) == 1):
            self.has_routing = True
        elif func is F.batch_norm and kwargs.get("training") and len(args[0]) > 1:
            self.has_batch_statistics = True
        elif self._deterministic and func in _DROPOUT_FUNCTIONS:
            # The dropout probability is the only float that these take by position.
            args = [0.0 if isinstance(arg, float) else arg for arg in args]
            kwargs = kwargs | dict.fromkeys(kwargs.keys() & {"p", "dropout_p"}, 0.0)
        result = func(*args, **kwargs)
        if isinstance(result, Tensor):
            if self._deterministic and name in _SAMPLER_NAMES:
                result.fill_(_CONSTANT_SAMPLE)
            may_use_tf32 = result.dtype == torch.float32 and result.is_cuda
            tolerance = _TF32_TOLERANCE if may_use_tf32 else _ROUNDING_TOLERANCES.get(result.dtype)
            self.tolerance = max(self.tolerance, tolerance or 0.0)
        return result


@contextmanager
def perturb_zero_parameters(model: nn.Module) -> Iterator[None]:
    """Replace all-zero parameters, as in a new head or adapter, which would hide other layers."""
    slots = [
        (module._parameters, name, parameter)
        for module in model.modules()
        for name, parameter in module._parameters.items()
        if type(parameter) is nn.Parameter and parameter.requires_grad and not parameter.is_meta
    ]
    generator = torch.Generator().manual_seed(0)
    with ExitStack() as stack:
        # Stacked, so that a GPU is synchronised once.
        flags = [parameter.any().to(slots[0][2].device) for _, _, parameter in slots]
        for (parameters, name, parameter), is_nonzero in zip(
            slots, torch.stack(flags).tolist() if flags else [], strict=True
        ):
            if not is_nonzero:
                noise = torch.randn(parameter.shape, generator=generator, device="cpu")
                substitute = nn.Parameter(noise.mul_(_PERTURBATION_SCALE).to(parameter))
                stack.enter_context(patch_item(parameters, name, substitute))
        yield
