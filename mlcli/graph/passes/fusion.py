"""The pass that replaces chains of nodes by fused nodes. To add a fusion, append a pattern to `FUSION_PATTERNS`."""

import collections
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeGuard

from mlcli.backends.base import Backend
from mlcli.graph.ir import Node
from mlcli.graph.passes.fused_layers import NORM_PREFIX, FusableActivation, FusedBatchNorm, FusedConv2D
from mlcli.layers import Activation, BatchNorm, Conv2D, Eltwise, Layer, MaxPool2D
from mlcli.layers.base import ValueId


class NodeChain:
    """Consecutive nodes, each the only consumer of its predecessor's output. A pattern extends it one node at a time.

    Attributes:
        nodes: The nodes matched so far.
    """

    def __init__(self, root: Node, sole_consumers: Mapping[ValueId, Node], matched_nodes: Collection[Node]) -> None:
        self.nodes = [root]
        self._inputs = list(root.inputs)
        self._parameters = dict(root.parameters)
        self._sole_consumers = sole_consumers
        self._matched_nodes = matched_nodes

    def match_next[Matched](
        self, predicate: Callable[[Layer], TypeGuard[Matched]], parameter_prefix: str = ""
    ) -> Matched | None:
        """Append the next node and return its layer if that satisfies `predicate`. Otherwise return None.

        The node's other inputs become further inputs of the fused node, and its parameter keys get `parameter_prefix`.
        """
        value = self.nodes[-1].outputs[0]
        node = self._sole_consumers.get(value)
        if node is None or node in self._matched_nodes:
            return None
        layer = node.layer
        if not predicate(layer):
            return None
        self.nodes.append(node)
        self._inputs += [input_value for input_value in node.inputs if input_value != value]
        self._parameters |= {parameter_prefix + key: name for key, name in node.parameters.items()}
        return layer

    def create_fused_node(self, layer: Layer) -> Node:
        root = self.nodes[0]
        return Node(root.path, layer, tuple(self._inputs), self.nodes[-1].outputs, self._parameters, root.location)


class FusionPattern(NamedTuple):
    """A rule that fuses a chain of nodes.

    Attributes:
        root_type: The exact type of the chain's first layer. Subclasses may compute differently, and do not match.
        match: Takes that layer, a chain that starts at its node, and the backend. It extends the chain and returns the
            fused layer that computes all of it, or None if the pattern does not apply.
    """

    root_type: type[Layer]
    match: Callable[[Any, NodeChain, Backend], Layer | None]


def _is_fusable_activation(layer: Layer) -> TypeGuard[FusableActivation]:
    return isinstance(layer, FusableActivation) and layer.recordable


def _is_monotonic_activation(layer: Layer) -> TypeGuard[Activation]:
    return isinstance(layer, Activation) and layer.recordable


def _is_tiling_max_pool(layer: Layer) -> TypeGuard[MaxPool2D]:
    """Match max pooling whose windows have no gap, overlap or padding, for any image size."""
    if type(layer) is not MaxPool2D or layer.padding == "same" or layer.ceil_mode:
        return False
    return layer.get_window(image_size=layer.kernel).is_tiling


def _is_channel_batchnorm(layer: Layer) -> TypeGuard[BatchNorm]:
    return type(layer) is BatchNorm and layer.axis == 1


def _is_unweighted_sum(layer: Layer) -> TypeGuard[Eltwise]:
    return type(layer) is Eltwise and layer.op == "sum" and layer.coeff is None


def _match_batchnorm(norm: BatchNorm, chain: NodeChain, _ops: Backend) -> FusedBatchNorm:
    """Match batchnorm → (sum) → (activation)."""
    has_shortcuts = chain.match_next(_is_unweighted_sum) is not None
    activation = chain.match_next(_is_monotonic_activation if has_shortcuts else _is_fusable_activation)
    return FusedBatchNorm.model_construct(norm=norm, activation=activation)


def _match_convolution(conv: Conv2D, chain: NodeChain, ops: Backend) -> FusedConv2D | None:
    """Match conv2d → activation → (max pooling), or conv2d → (max pooling) → (batchnorm) → (sum) → (activation)."""
    if ops.convolutions is None:
        return None
    activation: FusableActivation | None = chain.match_next(_is_monotonic_activation)
    pool = chain.match_next(_is_tiling_max_pool)
    fused_norm = None
    if activation is None:
        norm = chain.match_next(_is_channel_batchnorm, parameter_prefix=NORM_PREFIX)
        if norm is not None:
            fused_norm = _match_batchnorm(norm, chain, ops)
        else:
            chain.match_next(_is_unweighted_sum)
            activation = chain.match_next(_is_fusable_activation)
    return FusedConv2D.model_construct(conv=conv, pool=pool, activation=activation, fused_norm=fused_norm)


FUSION_PATTERNS = (
    FusionPattern(Conv2D, _match_convolution),
    FusionPattern(BatchNorm, _match_batchnorm),
)


def fuse_nodes(
    nodes: Sequence[Node], targets: Iterable[ValueId], ops: Backend, patterns: Sequence[FusionPattern] = FUSION_PATTERNS
) -> list[Node]:
    """Return `nodes` with each matching chain replaced by one fused node.

    Args:
        nodes: The nodes in topological order.
        targets: The values that must remain available. A value with several consumers also remains.
        ops: The backend, which may lack the kernels of a pattern.
        patterns: The patterns to try at each node. The first that matches is applied.
    """
    sole_consumers = _find_sole_consumers(nodes, targets)
    matched_nodes: set[Node] = set()  # the nodes of all chains so far
    replacements: dict[Node, Node] = {}
    for node in nodes:
        for pattern in patterns:
            if node in matched_nodes or type(node.layer) is not pattern.root_type:
                continue
            chain = NodeChain(node, sole_consumers, matched_nodes)
            fused_layer = pattern.match(node.layer, chain, ops)
            if fused_layer is not None:
                matched_nodes.update(chain.nodes)
                # The fused node takes the position of the chain's last node, where all its inputs are available.
                replacements[chain.nodes[-1]] = chain.create_fused_node(fused_layer)

    optimized_nodes = []
    for node in nodes:
        if node in replacements:
            optimized_nodes.append(replacements[node])
        elif node not in matched_nodes:
            optimized_nodes.append(node)
    return optimized_nodes


def _find_sole_consumers(nodes: Sequence[Node], targets: Iterable[ValueId]) -> dict[ValueId, Node]:
    """Map each value that is read exactly once, and is not a target, to the node that reads it."""
    use_counts = collections.Counter([*targets, *(value for node in nodes for value in node.inputs)])
    return {value: node for node in nodes for value in node.inputs if use_counts[value] == 1}
