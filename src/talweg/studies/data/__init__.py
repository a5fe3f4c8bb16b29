"""The data sets of the demo and the studies, and the tasks that are built from them."""

from talweg.studies.data.cifar import load_cifar_split
from talweg.studies.data.fashion import load_fashion_subset

__all__ = ["load_cifar_split", "load_fashion_subset"]
