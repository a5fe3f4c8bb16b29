"""The experiments of "SANE: The phases of gradient descent", and our tests of its measure."""

from talweg.studies.sane import dynamics, reduced, regret, selection

STUDIES = dynamics.STUDIES | selection.STUDIES | reduced.STUDIES | regret.STUDIES
