"""State that is derived from the weights, and therefore must not be averaged.

Names only propose candidates. Shapes, dtypes and values decide.
"""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from talweg.averaging.checkpoints.history import is_continuous
from talweg.storage.checkpoints import LazyTensor

NamedTensors = Mapping[str, Tensor | LazyTensor]

_PARAMETRIZATION_PREFIX = re.compile(r"(.*parametrizations\.[^.]+)\.(\d+)\.")
_SCALE_NAME = re.compile(r"scale|absmax|zero|offset|quant_map|quant_state|scb", re.IGNORECASE)
# A module that has either set of tensors is an observer or a fake quantiser of `torch.ao`.
_QUANTIZER_SIGNATURES = ({"min_val", "max_val"}, {"scale", "zero_point"})
# The rounding error of the norm of a bfloat16 unit vector is below this.
_UNIT_NORM_TOLERANCE = 0.02


@dataclass(frozen=True)
class SpectralNormState:
    """The names of the singular vectors of one spectral norm, and of the matrix they belong to."""

    u: str
    v: str
    weight: str
    mask: str | None
    """The pruning mask that multiplies `weight` before it is normalised."""

    @property
    def input_names(self) -> list[str]:
        return [self.u, self.v, self.weight, *filter(None, [self.mask])]

    @torch.no_grad()
    def recompute(
        self, tensors: NamedTensors, *, power_iterations: int | None = None
    ) -> dict[str, Tensor]:
        """Return the top singular vectors of the averaged `weight`, given the newest `u` and `v`.

        The result is exact by default. `power_iterations` refines the given vectors instead, with
        no host synchronisation.
        """
        old_u, old_v, weight = (_read(tensors[name]) for name in (self.u, self.v, self.weight))
        weight = weight.to(torch.promote_types(weight.dtype, torch.float32))
        if self.mask is not None:
            weight = weight * _read(tensors[self.mask]).to(weight)
        u, v = old_u.to(weight), old_v.to(weight)
        matrix = _reshape_to_matrix(weight, u, v)
        if power_iterations is None:
            v = _compute_top_right_singular_vector(matrix)
            u = F.normalize(matrix @ v, dim=0)
        for _ in range(power_iterations or 0):
            v = F.normalize(matrix.mH @ u, dim=0)
            u = F.normalize(matrix @ v, dim=0)
        return {self.u: u.to(old_u), self.v: v.to(old_v)}


@dataclass(frozen=True)
class DerivedState:
    """The derived tensors of one model."""

    names: frozenset[str]
    """Every tensor to take from the newest sample, including those listed below."""
    spectral_norms: tuple[SpectralNormState, ...]
    quantized: Mapping[str, tuple[str, ...]]
    """Each tensor of quantisation codes, with the scales and zero points stored beside it."""

    def recompute(
        self, tensors: NamedTensors, *, power_iterations: int | None = None
    ) -> dict[str, Tensor]:
        """Return the tensors to replace in `tensors`: averaged weights, and the newest `names`."""
        return {
            name: tensor
            for state in self.spectral_norms
            for name, tensor in state.recompute(tensors, power_iterations=power_iterations).items()
        }


@torch.no_grad()
def find_derived_state(tensors: NamedTensors, *, trainable: Collection[str] = ()) -> DerivedState:
    """Find spectral-norm vectors, pruning masks and quantisation state in a model's `tensors`.

    The tensors named in `trainable` are never derived, and their values are not read.
    """
    trainable = set(trainable)
    candidates = {name: tensor for name, tensor in tensors.items() if name not in trainable}
    masks = {
        name
        for name, tensor in candidates.items()
        if "mask" in _split_name(name)[1] and _is_binary(tensor)
    }
    names, spectral_norms = set(masks), []
    for u, v in _find_unit_vector_pairs(candidates):
        names |= {u, v}
        if state := _find_spectral_norm_weight(tensors, u, v, masks):
            spectral_norms.append(state)
    modules: dict[str, set[str]] = defaultdict(set)
    for prefix, attribute in map(_split_name, candidates):
        modules[prefix].add(attribute)
    for prefix, attributes in modules.items():
        for signature in _QUANTIZER_SIGNATURES:
            if signature <= attributes:
                names |= {prefix + name for name in attributes & {*signature, "histogram"}}
    quantized = dict(_find_quantized_tensors(candidates, modules, masks))
    names.update(quantized, *quantized.values())
    return DerivedState(frozenset(names), tuple(spectral_norms), quantized)


def _read(tensor: Tensor | LazyTensor) -> Tensor:
    return tensor.read() if isinstance(tensor, LazyTensor) else tensor


def _split_name(name: str) -> tuple[str, str]:
    """Return the module's prefix, with its trailing dot, and the attribute's name."""
    prefix, dot, attribute = name.rpartition(".")
    return prefix + dot, attribute


def _is_binary(tensor: Tensor | LazyTensor) -> bool:
    values = _read(tensor)
    return values.layout == torch.strided and bool(((values == 0) | (values == 1)).all())


def _is_unit_vector(tensor: Tensor | LazyTensor) -> bool:
    if len(tensor.shape) != 1:
        return False
    return abs(float(_read(tensor).abs().float().norm()) - 1) < _UNIT_NORM_TOLERANCE


def _find_unit_vector_pairs(tensors: NamedTensors) -> Iterator[tuple[str, str]]:
    for u in tensors:
        v = u.removesuffix("_u") + "_v"
        if u.endswith("_u") and v in tensors and all(_is_unit_vector(tensors[n]) for n in (u, v)):
            yield u, v


def _find_spectral_norm_weight(
    tensors: NamedTensors, u: str, v: str, masks: Collection[str]
) -> SpectralNormState | None:
    """Return None if the normalised matrix is not stored, as after another parametrization."""
    stem = u.removesuffix("_u")
    if match := _PARAMETRIZATION_PREFIX.fullmatch(stem):
        if match[2] != "0":
            return None
        weight = f"{match[1]}.original"
    else:
        weight = f"{stem}_orig"
    mask = None
    if f"{weight}_mask" in masks:
        weight, mask = f"{weight}_orig", f"{weight}_mask"
    if weight not in tensors:
        return None
    shape, (row_count,), (column_count,) = (tensors[name].shape for name in (weight, u, v))
    if row_count not in shape or math.prod(shape) != row_count * column_count:
        return None
    return SpectralNormState(u, v, weight, mask)


def _reshape_to_matrix(weight: Tensor, u: Tensor, v: Tensor) -> Tensor:
    """`dim` is not stored. Of those that match the length of `u`, it maximises |uᴴWv|."""
    matrix, *alternatives = [
        weight.movedim(dim, 0).reshape(size, -1)
        for dim, size in enumerate(weight.shape)
        if size == len(u)
    ]
    for other in alternatives:
        is_better = torch.vdot(u, other @ v).abs() > torch.vdot(u, matrix @ v).abs()
        matrix = torch.where(is_better, other, matrix)
    return matrix


def _compute_top_right_singular_vector(matrix: Tensor) -> Tensor:
    """Use the smaller Gram matrix, whose eigendecomposition is cheaper than an SVD."""
    if matrix.shape[0] >= matrix.shape[1]:
        return torch.linalg.eigh(matrix.mH @ matrix).eigenvectors[:, -1]
    return F.normalize(matrix.mH @ _compute_top_right_singular_vector(matrix.mH), dim=0)


def _find_quantized_tensors(
    tensors: NamedTensors, modules: Mapping[str, Collection[str]], masks: Collection[str]
) -> Iterator[tuple[str, tuple[str, ...]]]:
    for name, tensor in tensors.items():
        prefix, attribute = _split_name(name)
        dtype = tensor.dtype
        # bitsandbytes nests its scales under the weight, whose codes may have any dtype.
        is_packed = f"{name}.absmax" in tensors
        if (is_continuous(dtype) and not is_packed) or dtype == torch.bool or name in masks:
            continue
        scales = tuple(
            module + other
            for module in (prefix, f"{name}.")
            for other in sorted(modules.get(module, ()))
            if _SCALE_NAME.search(other) and module + other != name
        )
        if not tensor.shape or _SCALE_NAME.search(attribute):
            continue
        # Other integer tensors are counters, indices or the state of a random number generator.
        if (
            is_packed
            or dtype.is_floating_point
            or "weight" in attribute
            or (scales and dtype.itemsize < 8)
            or (dtype.itemsize == 1 and len(tensor.shape) > 1 and not _is_binary(tensor))
        ):
            yield name, scales
