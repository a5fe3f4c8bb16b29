"""Averaging rules, one in each file: when to sample the weights, and each sample's weight."""

from talweg.averaging.rules.base import Rule
from talweg.averaging.rules.ema import EMA
from talweg.averaging.rules.power_ema import PowerEMA
from talweg.averaging.rules.swa import PSWA, SWA
from talweg.averaging.rules.window import Window

__all__ = ["EMA", "PSWA", "SWA", "PowerEMA", "Rule", "Window"]
