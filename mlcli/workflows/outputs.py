"""Converting a model's outputs to predictions: probabilities, or values in the targets' units."""

import numpy as np

from mlcli.model import Model
from mlcli.training.losses import BCE
from mlcli.training.objective import LossTerm


def find_label_term(model: Model) -> LossTerm | None:
    """Return the first classification loss term that reads the labels, or else the first term that reads them."""
    terms = [term for term in model.trainer.objective.terms if term.target == model.network.graph.label]
    classification_terms = [term for term in terms if term.loss.is_classification]
    return next(iter(classification_terms or terms), None)


def convert_outputs(model: Model, term: LossTerm | None, outputs: np.ndarray) -> np.ndarray:
    """Apply the sigmoid, softmax or inverse target scaling that the loss implies.

    Args:
        outputs: (N, ...) values of `term.loss_input`, or of the first output if `term` is None.

    Returns:
        A float64 array (N, columns). A single sigmoid unit that separates two classes gives two columns.
    """
    outputs = outputs.reshape(len(outputs), -1).astype(np.float64)
    if term is None or not term.loss.is_classification:
        return model.target_scaler.inverse_transform(outputs) if model.target_scaler else outputs
    if isinstance(term.loss, BCE):
        logits = np.hstack([-outputs, outputs]) if model.classes else outputs
        return np.exp(-np.logaddexp(0, -logits))
    if not model.classes:
        return outputs
    with np.errstate(invalid="ignore"):  # an infinite logit gives NaN, which callers report
        exponentials = np.exp(outputs - outputs.max(axis=1, keepdims=True))
    return exponentials / exponentials.sum(axis=1, keepdims=True)


def name_outputs(model: Model, output_count: int) -> list[str]:
    """Return the target columns if the model predicts those of a table, and otherwise `output 0`, `output 1`, ..."""
    label_names = model.origin.dataset_metadata.label_names if model.origin and find_label_term(model) else None
    return label_names or [f"output {index}" for index in range(output_count)]
