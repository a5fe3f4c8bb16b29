"""The trace of a curvature matrix, in total and by layer."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from talweg.curvature.operators import Curvature, Progress
from talweg.linalg.estimate import Estimate
from talweg.linalg.trace import MAX_BASIS_SIZE, estimate_trace
from talweg.objective.state import Mode

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, repr=False)
class Trace(Estimate):
    by_layer: dict[str, Estimate]
    mode: Mode
    precision: str = "highest"
    """What most probes used, as is `method`. The errors include its measured bias."""
    method: str = "exact"

    def __repr__(self) -> str:
        width = max(map(len, self.by_layer))
        lines = [f"  {name:<{width}}  {part}" for name, part in self.by_layer.items()]
        return "\n".join([f"Trace {self} ({self.mode} mode)", *lines])

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        from talweg.plots.spectra import plot_layers

        parts = self.by_layer.values()
        return plot_layers(
            list(self.by_layer), [p.value for p in parts], [p.error for p in parts], ax=ax
        )


def trace(
    operator: Curvature,
    *,
    tolerance: float = 0.01,
    max_products: int = 5000,
    seed: int = 0,
    progress: Progress | None = None,
) -> Trace:
    """Estimate the trace until its standard error is at most `tolerance` of it."""
    operator = operator._with_same_diagonal()
    layers, layout = operator.layers, operator.layout(split=True)
    sizes = [layout.get_local_length(span) for span in layers.values()]
    with operator.as_linear_operator(
        MAX_BASIS_SIZE, progress, split=True, expected=40
    ) as linear_operator:
        result = estimate_trace(
            linear_operator, sizes, tolerance=tolerance, max_products=max_products, seed=seed
        )
    total, by_layer = result.total, dict(zip(layers, result.blocks, strict=True))
    return Trace(total.value, total.error, by_layer, operator.mode, result.precision, result.method)
