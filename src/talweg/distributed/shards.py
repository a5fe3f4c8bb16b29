"""Conversions between DTensors and this rank's shard of them."""

from typing import Any

import torch
from torch import Tensor

from talweg._pytree import map_tensors
from talweg.distributed.communicator import Communicator


def get_real_shard(tensor: Any) -> Tensor:
    """A view of the real numbers that this rank has of `tensor`, outside autograd."""
    shard = get_local_shard(tensor)
    return torch.view_as_real(shard) if shard.is_complex() else shard


def clone_from_real_shard(shard: Tensor, like: Any) -> Tensor:
    """Undo `get_real_shard`, as a copy: sharded as `like` is, or else on the CPU."""
    if like.is_complex():
        shard = torch.view_as_complex(shard.contiguous())
    if not is_sharded(like):
        return shard.to("cpu", copy=True)
    return type(like).from_local(
        shard.clone(), like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    )


def gather_full_tensor(tensor: Any) -> Tensor:
    if not is_sharded(tensor):
        return tensor
    # A shard that FSDP2 has offloaded must return to the mesh's device for the collective.
    return tensor.to(tensor.device_mesh.device_type).full_tensor()


def gather_full_tensors[T](state: T) -> T:
    """Gather `state` to rank 0's CPU, one tensor at a time. The other ranks keep their shards."""

    def gather(tensor: Any) -> Tensor:
        if not is_sharded(tensor):
            return tensor
        full_tensor = gather_full_tensor(tensor)
        return full_tensor.cpu() if Communicator().rank == 0 else tensor

    return map_tensors(gather, state)


def extract_real_shard(value: Tensor, like: Any) -> Tensor:
    """The shard of `value`, sharded or full, that matches this rank's shard of `like`."""
    if is_sharded(like) and not is_sharded(value) and value.shape == like.shape:
        from torch.distributed.tensor import distribute_tensor

        value = distribute_tensor(value, like.device_mesh, like.placements, src_data_rank=None)
    return get_real_shard(value)


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")


def get_local_shard(tensor: Any) -> Tensor:
    """This rank's shard of `tensor`, outside autograd."""
    with torch.no_grad():
        return (tensor.to_local() if is_sharded(tensor) else tensor).detach()
