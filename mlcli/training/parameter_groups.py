"""`train.groups`, and the selection of the parameters that an optimizer treats differently."""

from collections.abc import Collection, Iterable, Sequence
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from mlcli.config.base import Settings
from mlcli.config.fields import Names, NonNegativeFloat, create_spec_validator
from mlcli.errors import InputError
from mlcli.graph.ir import Graph, Node
from mlcli.graph.parameters import ParameterStore, select_parameters
from mlcli.layers.base import ValueId
from mlcli.training.optimizers import Optimizer, ParameterViews
from mlcli.utils.shapes import Array, Shape


class GroupConfig(Settings):
    """One entry of `train.groups`."""

    parameters: Names = Field(description="Names of layers or parameters, in which `*` matches any characters.")
    optimizer: Annotated[Optimizer, create_spec_validator(Optimizer)] | None = Field(
        default=None, description="Replaces `train.optimizer`, and `train.lr` with its own `lr`."
    )
    lr: NonNegativeFloat | None = Field(default=None, description="The base learning rate of these parameters.")
    lr_scale: NonNegativeFloat | None = Field(default=None, description="A factor on the rate, instead of `lr`.")
    weight_decay: NonNegativeFloat | None = Field(default=None, description="Replaces the optimizer's weight decay.")

    @classmethod
    def get_display_name(cls) -> str:
        return "A group"

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        if not self.parameters:
            raise ValueError("'parameters' must name at least one layer or parameter")
        if self.lr is not None and self.lr_scale is not None:
            raise ValueError(f"lr={self.lr:g} conflicts with lr_scale={self.lr_scale:g}. Remove one")
        if self.optimizer is not None:
            self.optimizer.check_lr_conflict(self.lr)
        return self

    @property
    def base_lr(self) -> float | None:
        """The group's own learning rate before `lr_scale`, or None if it follows `train.lr`."""
        if self.lr is None and self.optimizer is not None:
            return self.optimizer.lr
        return self.lr

    def compute_lr_scale(self, train_lr: float) -> float:
        """Return the ratio of the group's learning rate to `train_lr`, which the schedule preserves."""
        lr_scale = 1.0 if self.lr_scale is None else self.lr_scale
        if self.base_lr is None:
            return lr_scale
        return lr_scale * self.base_lr / train_lr

    def to_config(self, include_defaults: bool = False) -> Any:
        config = super().to_config(include_defaults)
        if include_defaults and self.optimizer is not None and self.lr is not None:
            del config["optimizer"][self.optimizer.kind]["lr"]  # `lr` may be set in one place only
        return config


def select_group_parameters(groups: Sequence[GroupConfig], parameter_names: Collection[str]) -> list[set[str]]:
    """Return the names of each group's parameters.

    Raises:
        InputError: If a pattern matches no parameter, or one that an earlier group has.
    """
    selections: list[set[str]] = []
    for group in groups:
        location = group.get_location("parameters")
        names = select_parameters(parameter_names, group.parameters, location)
        for earlier_group, earlier_names in zip(groups, selections, strict=False):
            if shared_names := names & earlier_names:
                raise InputError(
                    f"The parameter {min(shared_names)} is in two groups: [{', '.join(earlier_group.parameters)}] and "
                    f"[{', '.join(group.parameters)}]. Make one of the patterns more specific.",
                    location,
                )
        selections.append(names)
    return selections


def create_parameter_views(
    store: ParameterStore, names: Collection[str], flat_slots: Sequence[Array]
) -> tuple[dict[str, ParameterViews], list[ParameterViews]]:
    """Return the `parameters` and the `flat_spans` of a `ParameterGroup` that consists of `names`."""
    slot_views = [store.get_views(slot) for slot in flat_slots]
    parameters = {
        name: ParameterViews(store.values[name], gradient, [views[name] for views in slot_views])
        for name, gradient in store.gradients.items()
        if name in names
    }
    flat_spans = []
    for span in store.get_spans(names):
        slots = [slot[span] for slot in flat_slots]
        flat_spans.append(ParameterViews(store.flat_values[span], store.flat_gradients[span], slots))
    return parameters, flat_spans


def is_matrix_shape(shape: Shape) -> bool:
    """Return whether a parameter has several rows (axis 0) and several columns (all other axes)."""
    return len(shape) >= 2 and shape[0] > 1 and max(shape[1:]) > 1


def find_hidden_matrices(graph: Graph, loss_inputs: Iterable[ValueId]) -> set[str]:
    """Return the names of the matrices that a layer multiplies its input by, and that another such layer follows.

    That excludes embedding tables and output layers, and any weight that is tied to one.
    """

    def list_matrices(node: Node) -> list[str]:
        return [name for name in node.parameters.values() if len(graph.parameters[name].shape) >= 2]

    def applies_matrix(node: Node) -> bool:
        input_shapes = [graph.shapes[value] for value in node.inputs]
        return bool(list_matrices(node)) and node.layer.count_multiply_adds(*input_shapes) > 0

    nodes, _ = graph.find_dependencies(loss_inputs)
    matrix_inputs = [value for node in nodes if applies_matrix(node) for value in node.inputs]
    _, hidden_values = graph.find_dependencies(matrix_inputs)
    hidden_names = set()
    excluded_names = set()
    for node in nodes:
        if applies_matrix(node) and not hidden_values.isdisjoint(node.outputs):
            hidden_names.update(list_matrices(node))
        else:
            excluded_names.update(list_matrices(node))
    return {name for name in hidden_names - excluded_names if is_matrix_shape(graph.parameters[name].shape)}
