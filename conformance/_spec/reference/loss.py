"""The reference's loss on one batch: a forward pass alone, in little memory."""

from typing import Any

import numpy as np

from conformance._core.arrays import in_dtype
from conformance._core.contract import AnyBatch, Arrays
from conformance._spec.models.network import Network
from conformance._spec.reference.noise import Noise

_ELEMENTS_AT_ONCE = {"images": 8 * 3 * 224**2, "input_ids": 512}
"""Of a batch's first array. In float64, ResNet-50's layers or GPT-2's logits then take 200 MiB."""


def batch_loss(
    network: Network, weights: Arrays, batch: AnyBatch, dtype: str, noise: Noise | None = None
) -> float:
    """The mean loss. Unless batch norm couples the rows, they are taken a few at a time."""
    rows = len(batch.labels)
    if not (network.training and network.model.buffers):
        rows = max(1, _ELEMENTS_AT_ONCE[batch._fields[0]] // batch[0][0].size)
    total = 0.0
    for start in range(0, len(batch.labels), rows):
        part = in_dtype(type(batch)(*(x[start : start + rows] for x in batch)), dtype)
        if part.counted:
            output = _output(network, weights, part, dtype, noise)
            total += part.counted * float(network.loss_of(output, part))
    return total / batch.counted if batch.counted else np.nan


def _output(
    network: Network, weights: Arrays, batch: AnyBatch, dtype: str, noise: Noise | None
) -> Any:
    """Each layer's output is dropped after its last use."""
    last_user = {name: node.name for node in network.nodes for name in node.inputs}
    alive = dict(network.model.inputs_of(batch))
    for node in network.nodes:
        arguments = (
            alive[name] if name in alive else np.asarray(weights[name], dtype)
            for name in node.arguments
        )
        output = node.operator.forward(*arguments)
        alive[node.name] = noise.on_result(output) if noise and node.parameters else output
        for name in {x for x in node.inputs if last_user[x] == node.name}:
            alive.pop(name, None)
    return alive[network.model.output]
