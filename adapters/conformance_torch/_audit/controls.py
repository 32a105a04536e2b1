"""Setting a script's weights, and seeing how it shares them among ranks."""

import gc
import re
import sys
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from conformance_torch._audit import internals
from conformance_torch._audit.alone import array, flat
from conformance_torch._audit.calls import Calls
from conformance_torch._audit.tensors import is_distributed, unseen

_FSDP = "torch.distributed.fsdp._fully_shard"
_INEXACT_HOOKS = re.compile("powersgd|localsgd|quantiz|optimizer", re.IGNORECASE)


class Controls:
    def __init__(self, calls: Calls) -> None:
        self._writes, self._collectives, self.loss_is_scaled = (
            calls.writes,
            calls.collectives,
            False,
        )
        self._sharing: dict[int, str] = {}
        self._replicas: dict[int, list[int]] = {}
        """The ranks of each parameter's DDP."""
        self._sharded: dict[int, Any] = {}
        """FSDP's own record of each shard."""
        self._shards: dict[int, Any] = {}
        """By the gathered copy."""
        self._groups: list[Any] = []

    def seed(self, number: int) -> None:
        torch.manual_seed(number)

    def random_state(self) -> bytes:
        with unseen():
            devices = [torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else []
            return b"".join(array(x).tobytes() for x in (torch.get_rng_state(), *devices))

    def is_parameter(self, tensor: Any) -> bool:
        return isinstance(tensor, torch.nn.Parameter)

    def write(self, tensor: Any, values: Any) -> None:
        with unseen(), torch.no_grad():
            self._writes.forget(flat([tensor, self._gathered(tensor)]))
            # What FSDP has fetched ahead would replace the new values.
            while self._groups:
                self._groups.pop().wait_for_unshard()
            whole = torch.from_numpy(np.array(values, order="C"))
            whole = torch.view_as_complex(whole) if tensor.is_complex() else whole
            self._put(tensor, whole)
            gathered = self._gathered(tensor)
            if gathered is not None and internals.local_part(gathered).untyped_storage().size():
                self._put(gathered, whole)

    def _put(self, tensor: Any, whole: Any) -> None:
        local, part = internals.local_part(tensor), whole
        for axis, start in enumerate(shard[1] if (shard := self.shard(tensor)) else ()):
            part = part.narrow(axis, min(start, part.shape[axis]), local.shape[axis])
        if local.layout == torch.strided and not torch.equal(local.cpu(), part.to(local.dtype)):
            local.data.copy_(part)

    def rank(self) -> tuple[int, int]:
        return (dist.get_rank(), dist.get_world_size()) if is_distributed() else (0, 1)

    def follow_traffic(self, traffic: Any) -> None:
        self._collectives.traffic = traffic

    def see_loss(self, outputs: Any, by_scaler: bool) -> None:
        nodes = [x.grad_fn for x in flat(outputs) if x.grad_fn]
        nodes = [x for own in nodes for x, _ in own.next_functions if x] if by_scaler else nodes
        self.loss_is_scaled = any(x.name().startswith(("Div", "Mul")) for x in nodes)

    def survey(self) -> None:
        self._sharing, self._sharded, self._groups = {}, {}, []
        fsdp = sys.modules.get(f"{_FSDP}._fsdp_param_group")
        for x in gc.get_objects() if dist.is_initialized() else ():
            if issubclass(type(x), torch.nn.parallel.DistributedDataParallel):
                hooks = " ".join(repr(hook) for hook, _ in internals.communication_hooks(x))
                kind = "replicated" if _spans_all(x.process_group) else "placed"
                kind = "other" if _INEXACT_HOOKS.search(hooks) else kind
                ranks = dist.get_process_group_ranks(x.process_group)
                for name, parameter in x.module.named_parameters():
                    if name not in x.parameters_to_ignore:
                        self._sharing[id(parameter)], self._replicas[id(parameter)] = kind, ranks
            elif fsdp and type(x) is fsdp.FSDPParamGroup:
                self._groups.append(x)
            elif fsdp and type(x) is fsdp.FSDPParam:
                self._sharded[id(x.sharded_param)] = x
                whole = _spans_all(x.mesh_info.mesh)
                self._sharing[id(x.sharded_param)] = "sharded" if whole else "placed"
        shards = (x.sharded_param for x in self._sharded.values())
        self._shards = {id(self._gathered(x)): x for x in shards}

    def is_gathering(self) -> bool:
        modules = (str(x.f_globals.get("__name__")) for x, _ in traceback.walk_stack(None))
        return any(x.startswith(_FSDP) for x in modules)

    def _gathered(self, tensor: Any) -> Any:
        return internals.unsharded(self._sharded.get(id(tensor)))

    def lasting(self, tensor: Any) -> Any:
        return self._shards.get(id(tensor), tensor)

    def sharing(self, tensor: Any) -> str:
        return self._sharing.get(id(tensor), "placed" if internals.is_sharded(tensor) else "")

    def mesh(self, tensor: Any) -> list[int]:
        if not internals.is_sharded(tensor):
            return self._replicas.get(id(tensor), [])
        with unseen():
            return sorted(tensor.device_mesh.mesh.flatten().tolist())

    def partial(self, tensor: Any) -> tuple[list[int], float] | None:
        if not internals.is_sharded(tensor.grad) or tensor.grad.placements == tensor.placements:
            return None
        mesh, factor = tensor.device_mesh, 1.0
        place: list[Any] = list(mesh.get_coordinate())
        for axis, (own, kind) in enumerate(
            zip(tensor.placements, tensor.grad.placements, strict=True)
        ):
            if own.is_replicate() and not kind.is_replicate():
                place[axis] = slice(None)
            if kind.is_partial("avg") or (kind.is_replicate() and not own.is_replicate()):
                factor /= mesh.size(axis)
        with unseen():
            return mesh.mesh[tuple(place)].flatten().tolist(), factor

    def shard(self, tensor: Any, of_gradient: bool = False) -> tuple[Any, Any] | None:
        tensor = tensor.grad if of_gradient else tensor
        if not internals.is_sharded(tensor) or not tensor.ndim:
            return None
        with unseen():
            _, start = internals.locate_shard(tensor.shape, tensor.device_mesh, tensor.placements)
            return tuple(tensor.shape), tuple(start)

    def on_gradient(self, tensor: Any, seen: Callable[[Any], None]) -> Callable[[], None]:
        """On the node that accumulates it, which `autograd.grad` does not reach."""
        own = self._gathered(tensor) if internals.is_sharded(tensor) else tensor
        if own is None or internals.is_sharded(own) or not own.requires_grad:
            return lambda: None

        def hook(gradients: Any) -> None:
            if gradients[0] is not None:
                with unseen():
                    seen(array(gradients[0]))

        with unseen(), torch.enable_grad():
            # A gathered parameter may have no storage now, and so cannot be viewed.
            node = torch.ops.aten.alias(own).grad_fn.next_functions[0][0]
        handle = node.register_prehook(hook)
        return lambda: node and handle.remove()


def _spans_all(group: Any) -> bool:
    return bool(group.size() == dist.get_world_size())
