"""The experiments of "Stochastic Weight Averaging Revisited"."""

from talweg.studies.swa import graphs, images, text

STUDIES = images.STUDIES | graphs.STUDIES | text.STUDIES
