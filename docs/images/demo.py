"""Draw demo.png from the logs that `talweg demo` has written to talweg-demo/."""

from pathlib import Path

from matplotlib.figure import Figure

from talweg.report import plots
from talweg.studies.demo import FULL_BATCH, MINIBATCH

log_directory = Path("talweg-demo")
figure = Figure(figsize=(9, 3.1), layout="constrained")
left, right = figure.subplots(1, 2)
plots.sharpness(log_directory / FULL_BATCH, ax=left)
plots.averaging(log_directory / MINIBATCH, ax=right)
left.set_title("Full-batch descent meets the edge of stability", loc="left", size=11, pad=36)
right.set_title("Minibatch SGD beside its periodic average", loc="left", size=11, pad=36)
right.set_ylabel("Held-out loss")
figure.savefig(Path(__file__).with_suffix(".png"), dpi=110)
