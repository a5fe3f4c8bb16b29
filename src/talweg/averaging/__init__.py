"""Weight averaging: rules, the Averager that applies them, and learning-rate schedules."""

from talweg.averaging.averager import Averager, Period
from talweg.averaging.batchnorm import refresh_batchnorm
from talweg.averaging.checkpoints import average_checkpoints
from talweg.averaging.reconstruction import Reconstruction, reconstruct_ema
from talweg.averaging.rules import EMA, PSWA, SWA, PowerEMA, Rule, Window
from talweg.averaging.schedules import BackboneLR, CyclicalLR, HighConstantLR
from talweg.averaging.state import write_average

__all__ = [
    "EMA",
    "PSWA",
    "SWA",
    "Averager",
    "BackboneLR",
    "CyclicalLR",
    "HighConstantLR",
    "Period",
    "PowerEMA",
    "Reconstruction",
    "Rule",
    "Window",
    "average_checkpoints",
    "reconstruct_ema",
    "refresh_batchnorm",
    "write_average",
]
