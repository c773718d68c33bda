"""A quantised weight inside a `DTensor`, as tensor parallelism and FSDP2 hold it.

torch shards a weight's values. The layer then puts the same shard of the quantised tensors in their
place. Each tensor is split where it has an entry for each row or group of K, and is otherwise whole
on every rank. So are the few scales of square blocks, whose rows can then be split anywhere.
"""

import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor, distributed

from cutegemm.core.checks import has_dtensor, is_inside
from cutegemm.core.torch_private import local_of, set_local
from cutegemm.formats.checkpoints import state_dict
from cutegemm.formats.numeric import ceil_div
from cutegemm.formats.operand import Operand
from cutegemm.formats.slicing import shard_index
from cutegemm.nn.weight import KINDS, QuantizedWeight, from_operand, is_whole, wrap

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Placement


def quantized_shard(x: object) -> QuantizedWeight | None:
    """This rank's part, if `x` is a `DTensor` of a quantised weight."""
    local = local_of(cast(Tensor, x)) if has_dtensor(x) else None
    return local if is_whole(local) and KINDS[local.key].shards else None


def keep_quantized(old: object, new: "DTensor") -> None:
    """If `new` has the values of `old`, it gets their quantised tensors. Every rank calls this.

    As in `distribute_tensor`, the tensors are those of the first rank.
    """
    source = old if is_whole(old) else quantized_shard(old)
    if source is None or cast(Tensor, old).shape != new.shape or quantized_shard(new) is not None:
        return
    # FSDP2 puts its dimensions of the mesh before those of tensor parallelism.
    count = new.device_mesh.ndim - (0 if source is old else cast("DTensor", old).device_mesh.ndim)
    values, mesh = local_of(new), new.device_mesh
    shard = source.map_parts(lambda x: _from_first_rank(x.to(values.device), mesh, count))
    for dim, placement in enumerate(new.placements[:count]):
        shard = _split(shard, placement, mesh.get_local_rank(dim), mesh.size(dim))
    if not values.is_meta:
        is_same = (shard.dequantize().nan_to_num() == (values + 0).nan_to_num()).all()
        if not _from_first_rank(is_same, mesh, count):
            return
    set_local(new, shard.map_parts(_dense))
    if type(values) is Tensor and is_inside("fully_shard"):
        values.untyped_storage().resize_(0)  # FSDP2 would hold it until the first forward pass


def shard_like(whole: Tensor, like: "DTensor") -> "DTensor":
    """A weight that every rank has, with the placements of another. It keeps the format."""
    from torch.distributed.tensor import DTensor

    mesh = like.device_mesh
    if not is_whole(whole):
        local = _dense(_own_part(whole.detach(), like))
    else:
        for dim, placement in enumerate(like.placements):
            whole = _split(whole, placement, mesh.get_local_rank(dim), mesh.size(dim))
        local = whole.map_parts(_dense)
    return DTensor.from_local(local, mesh, like.placements, shape=like.shape, stride=like.stride())


def _dense(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _from_first_rank(x: Tensor, mesh: "DeviceMesh", dims: int) -> Tensor:
    x = _dense(x)
    for dim in range(dims) if not x.is_meta else ():
        distributed.broadcast(x.view(-1).view(torch.uint8), group=mesh.get_group(dim), group_src=0)
    return x


def _dim_of(placement: "Placement", dims: int) -> int | None:
    dim = getattr(placement, "dim", None)
    return None if dim is None else dim % dims


def is_split(name: str, operand: Operand, dim: int | None) -> bool:
    """Whether the tensor with this name is split when the weight is along `dim`."""
    format, dims = operand.format, operand.data.dim()
    if dim is None or name == "order" or dim >= operand.tensors()[name].dim():
        return False
    if name == "data" or dim < dims - 2:
        return True
    if name == "global_scale" or dim == dims - 2:
        return dim == dims - 2 and (name == "global_scale" or format.rows == 1)
    return format.group > 0


def _chunk(x: Tensor, dim: int, rank: int, ranks: int) -> Tensor:
    """As in `torch.chunk`, the last ranks may get less."""
    size = ceil_div(x.shape[dim], ranks)
    start = min(rank * size, x.shape[dim])
    return x.narrow(dim, start, min(size, x.shape[dim] - start))


def _split(x: QuantizedWeight, placement: "Placement", rank: int, ranks: int) -> QuantizedWeight:
    if (whole := x.held().typed()).swizzled:
        x = from_operand(whole._replace(scale=whole.linear_scale(), swizzled=False), x.dtype)
    operand, notes, dim = x.held(), json.loads(x.key), _dim_of(placement, x.dim())
    if dim == x.dim() - 1:
        shard_index(operand, dim, rank, ranks)  # raises if that would cut a group
        if operand.order is not None or x.shape[dim] % (ranks * operand.format.packing):
            raise ValueError(
                "A weight with activation ordering, or with an odd K for each rank, cannot be "
                f"split along its K of {x.shape[dim]}. Split its rows, or leave it whole."
            )
    parts = {
        name: _chunk(part, cast(int, dim), rank, ranks) if is_split(name, operand, dim) else part
        for name, part in x.parts.items()
    }
    first_rows = notes.get("shards", [])
    start = rank * ceil_div(x.shape[-2], ranks) if dim == x.dim() - 2 else 0
    notes["shards"] = [*first_rows, sum(first_rows[-1:]) + start]
    return wrap(json.dumps(notes), parts, x.dtype)


def _distributed(weight: "DTensor", name: str, local: Tensor, held: Operand) -> Tensor:
    """One of a sharded weight's tensors, as a `DTensor` that shares its memory."""
    from torch.distributed.tensor import DTensor, Replicate

    placements, shape = [], list(local.shape)
    for placement in weight.placements:
        splits = is_split(name, held, dim := _dim_of(placement, weight.dim()))
        placements.append(placement if splits else Replicate())
        if dim is not None and splits:
            shape[dim] = weight.shape[dim]
            if dim == weight.dim() - 1:
                shape[dim] = shape[dim] * local.shape[dim] // held.shape[dim]
    stride = torch.empty(shape, device="meta").stride()
    mesh = weight.device_mesh
    return DTensor.from_local(local, mesh, placements, shape=torch.Size(shape), stride=stride)


def entries(name: str, weight: "DTensor", activations: str | None) -> dict[str, Tensor]:
    """Those of the whole weight, where each tensor is a `DTensor`."""
    held = cast(QuantizedWeight, quantized_shard(weight)).held()
    shape = *weight.shape[:-1], weight.shape[-1] // held.format.packing
    found = state_dict.entries(name, held, activations, shape)
    for part in held.tensors():
        if (key := state_dict.key_of(name, part)) in found:
            found[key] = _distributed(weight, part, found[key], held)
    # A distributed checkpoint looks up each key as an attribute.
    vars(weight).update(dict.fromkeys([*held.tensors().keys() - {"data"}, state_dict.NOTES]))
    return found


def load(
    name: str, weight: "DTensor", activations: str | None, state: Mapping[str, Tensor]
) -> list[str]:
    """Fills this rank's part from tensors that are whole or sharded. Returns their keys."""
    own, notes = entries(name, weight, activations), state_dict.key_of(name, state_dict.NOTES)
    is_there = own.keys() <= state.keys()
    if not is_there or state_dict.read_notes(state, notes) != state_dict.read_notes(own, notes):
        raise ValueError(
            f"{name} is sharded, and the state dict does not have it in the same format and shape. "
            "Load it before sharding, or quantise the model as the saved one was."
        )
    for key, target in own.items():
        if key != notes:
            local_of(target).copy_(_own_part(state[key], cast("DTensor", target)))
    torch.autograd.graph.increment_version(local_of(own[name]))
    return list(own)


def _own_part(given: Tensor, like: "DTensor") -> Tensor:
    from torch.distributed.tensor import Shard

    mesh, placements = like.device_mesh, cast(Sequence["Placement"], like.placements)
    if has_dtensor(given):
        given = cast("DTensor", given)
        if (given.device_mesh, given.placements) == (mesh, placements):
            return local_of(given)
        given = given.full_tensor()
    given = given.reshape(like.shape)
    # FSDP2 splits what tensor parallelism has left, and marks that with a placement of its own.
    for index in sorted(range(mesh.ndim), key=lambda i: type(placements[i]) is not Shard):
        if (dim := _dim_of(placements[index], given.dim())) is not None:
            given = _chunk(given, dim, mesh.get_local_rank(index), mesh.size(index))
    return given
