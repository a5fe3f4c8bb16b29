from . import tasks as tasks
from .analysis import advise, direction_effects, eigenlines, plane, rank, rays, segment
from .averaging import (
    EMA,
    PSWA,
    SWA,
    Averager,
    BackboneLR,
    CyclicalLR,
    HighConstantLR,
    PowerEMA,
    Window,
    average_checkpoints,
    reconstruct_ema,
)
from .curvature import (
    GaussNewton,
    Hessian,
    density,
    eigenpairs,
    sharpness_by_layer,
    spectrum,
    trace,
)
from .dynamics import Tracker, phases
from .errors import (
    CapacityError,
    ConvergenceError,
    DerivativeError,
    InputError,
    NonFiniteError,
    TalwegError,
)
from .objective import Objective
from .report import write_report
from .storage.runs import load_run

__all__ = [
    "EMA",
    "PSWA",
    "SWA",
    "Averager",
    "BackboneLR",
    "CapacityError",
    "ConvergenceError",
    "CyclicalLR",
    "DerivativeError",
    "GaussNewton",
    "Hessian",
    "HighConstantLR",
    "InputError",
    "NonFiniteError",
    "Objective",
    "PowerEMA",
    "TalwegError",
    "Tracker",
    "Window",
    "advise",
    "average_checkpoints",
    "density",
    "direction_effects",
    "eigenlines",
    "eigenpairs",
    "load_run",
    "phases",
    "plane",
    "rank",
    "rays",
    "reconstruct_ema",
    "segment",
    "sharpness_by_layer",
    "spectrum",
    "trace",
    "write_report",
]
