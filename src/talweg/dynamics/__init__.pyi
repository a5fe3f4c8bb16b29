from .instability import Instability
from .phase_labels import Phases, phases
from .tracker import Tracker

__all__ = ["Instability", "Phases", "Tracker", "phases"]
