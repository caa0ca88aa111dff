"""Autoregressive decoding of a character-level language model, with temperature and top-p (nucleus) sampling."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field

from mlcli.config.base import Settings
from mlcli.config.fields import NonNegativeFloat, NonNegativeInt, PositiveFloat
from mlcli.data.tokenizer import END_TOKEN, START_TOKEN, UNKNOWN_TOKEN, Tokenizer
from mlcli.errors import InputError
from mlcli.graph.ir import Graph
from mlcli.layers.base import ValueId
from mlcli.model import Model
from mlcli.utils import progress
from mlcli.workflows.load import load

_GREEDY_TEMPERATURE = 1e-3  # below this, sampling is argmax
_TYPICAL_NUCLEUS_SIZE = 1024  # this many tokens nearly always hold `top_p` of the probability


class SamplingOptions(Settings):
    seed: NonNegativeInt | None = None
    temperature: Annotated[NonNegativeFloat, Field(le=100)] = 0.8
    top_p: Annotated[PositiveFloat, Field(le=1)] = 0.9

    @classmethod
    def get_display_name(cls) -> str:
        return "Option"


def sample(model: Model, start: str = "", length: int = 200, **options: object) -> str:
    """Continue a text with a character-level language model.

    Args:
        model: A model trained on the data source `tang`, `poems` or `text`, as `mlcli.load` returns it.
        start: The prompt. Characters outside the vocabulary are fed to the model as the unknown token.
        length: The maximum number of characters to generate. A model trained on poems stops earlier if it samples
            the end token.
        **options: `seed` (default: a new one for each call); `temperature`, from 0 to 100 (default 0.8), where 0
            always picks the most probable character; and `top_p`, above 0 and up to 1 (default 0.9), the probability
            mass of the most probable characters that are sampled from.

    Returns:
        `start` followed by the generated characters.

    Raises:
        InputError: If the model has no tokenizer, or an option is unknown or out of range.
    """
    sampling_options = SamplingOptions.from_mapping(options)
    tokenizer = require_tokenizer(model)
    rng = np.random.default_rng(sampling_options.seed)
    (token_ids,) = generate_tokens(model, tokenizer.encode(start), length, 1, sampling_options, rng)
    return start + tokenizer.decode(token_ids)


def load_for_generation(run: Path, device: str, threads: int | None) -> Model:
    """Load a run. With NumPy, `threads` defaults to 1.

    Each token takes several short matmuls. BLAS waits for all of its threads in each, so on a busy machine it is
    several times slower than one thread, and on an idle one it gains little.
    """
    if threads is None and device == "numpy":
        threads = 1
    return load(run, device=device, threads=threads)


def require_tokenizer(model: Model) -> Tokenizer:
    if model.tokenizer is None:
        raise InputError(
            "The model was not trained on characters, so it has no tokenizer. "
            "Use a run whose data.source is tang, poems or text."
        )
    return model.tokenizer


def generate_tokens(
    model: Model,
    prompt_ids: list[int],
    max_length: int,
    sequence_count: int,
    options: SamplingOptions,
    rng: np.random.Generator,
) -> list[list[int]]:
    """Sample independent continuations of a prompt, each up to the end token or `max_length` tokens.

    Returns:
        The token IDs of each continuation, without the prompt. Shorter ones are padded with the end token.
    """
    tokenizer = require_tokenizer(model)
    decoder = IncrementalDecoder(model, sequence_count)
    for token_id in prompt_ids:
        decoder.append_tokens(token_id)

    is_finished = np.zeros(sequence_count, bool)
    for step in progress.track_items("Writing", range(max_length)):
        log_probs = decoder.predict_log_probs()[:, : len(tokenizer)]
        log_probs[:, [START_TOKEN, UNKNOWN_TOKEN]] = -np.inf
        if step == 0 or not tokenizer.has_end_token:
            log_probs[:, END_TOKEN] = -np.inf
        token_ids = np.where(is_finished, END_TOKEN, sample_top_p(log_probs, options, rng))
        decoder.append_tokens(token_ids)
        is_finished = token_ids == END_TOKEN
        if is_finished.all():
            break
    return decoder.get_sequences()[:, len(prompt_ids) :].tolist()


def sample_top_p(logits: np.ndarray, options: SamplingOptions, rng: np.random.Generator) -> np.ndarray:
    """Sample one token per row from the nucleus: the fewest most probable tokens whose probabilities reach `top_p`.

    Args:
        logits: (N, vocabulary) unnormalized log-probabilities, with -inf for masked tokens.

    Returns:
        (N,) token IDs.
    """
    if options.temperature < _GREEDY_TEMPERATURE:
        return logits.argmax(axis=1)

    # weights = exp((logits - max) / temperature). The lower bound avoids NaN in a row that is fully masked.
    max_logits = np.maximum(logits.max(axis=1, keepdims=True), np.float32(-1e30))
    weights = logits - max_logits
    weights *= 1 / options.temperature
    np.exp(weights, out=weights)

    # Sampling a weight and then searching for its token needs only `sort`, several times faster than `argsort`.
    sorted_weights = np.sort(weights, axis=1)[:, ::-1]
    target_mass = weights.sum(axis=1, keepdims=True) * options.top_p
    top_weights = sorted_weights[:, :_TYPICAL_NUCLEUS_SIZE]
    if (top_weights.sum(axis=1, keepdims=True) >= target_mass).all():
        sorted_weights = top_weights
    cumulative_mass = sorted_weights.cumsum(axis=1)
    last_nucleus_ranks = (cumulative_mass[:, :-1] < target_mass).sum(axis=1, keepdims=True)
    nucleus_mass = np.take_along_axis(cumulative_mass, last_nucleus_ranks, axis=1)

    # Inverse transform sampling, with a threshold in (0, nucleus_mass].
    thresholds = nucleus_mass * (1 - rng.random(nucleus_mass.shape, np.float32))
    sampled_ranks = (cumulative_mass >= thresholds).argmax(axis=1, keepdims=True)
    has_sampled_weight = weights == np.take_along_axis(sorted_weights, sampled_ranks, axis=1)

    token_ids = has_sampled_weight.argmax(axis=1)
    tied_rows = np.flatnonzero(np.count_nonzero(has_sampled_weight, axis=1) > 1)
    for row in tied_rows:
        token_ids[row] = rng.choice(np.flatnonzero(has_sampled_weight[row]))
    return token_ids


class IncrementalDecoder:
    """A batch of N token sequences that grow one step at a time, and the model's recurrent state for each."""

    def __init__(self, model: Model, sequence_count: int) -> None:
        graph = model.graph
        logits = model.trainer.objective.terms[0].loss_input
        self._model = model
        self._logit_values = [logits]
        self._hidden_values = _get_output_projection_inputs(graph, logits)
        self._requires_context_window = not graph.supports_incremental_decoding([logits])
        self._context_length = graph.shapes[graph.inputs["input"]][1]
        self._steps = [np.full(sequence_count, START_TOKEN)]  # (N,) token IDs for each time step
        self._states: dict[str, np.ndarray] = {}  # by layer path, with the batch on axis 1
        self._consumed_step_count = 0  # the steps that `_states` reflects

    def append_tokens(self, token_ids: np.ndarray | int) -> None:
        """Append one token to each sequence. A single ID is appended to all of them."""
        sequence_count = len(self._steps[0])
        self._steps.append(np.broadcast_to(token_ids, sequence_count))

    def get_sequences(self) -> np.ndarray:
        """Return the (N, T) token IDs appended so far, without the start token."""
        return np.column_stack(self._steps)[:, 1:]

    def select_sequences(self, indices: np.ndarray) -> None:
        """Replace the batch with the sequences at `indices`, which may repeat."""
        self._steps = [token_ids[indices] for token_ids in self._steps]
        self._states = {path: state[:, indices] for path, state in self._states.items()}

    def predict_log_probs(self) -> np.ndarray:
        """Return the (N, vocabulary) log-probabilities of the next token."""
        if self._requires_context_window:
            log_probs, _ = self._run_forward(self._logit_values, self._steps[-self._context_length :], states={})
        else:
            log_probs = self._advance_states()
        log_probs -= log_probs.max(axis=1, keepdims=True)
        log_probs -= np.log(np.exp(log_probs).sum(axis=1, keepdims=True))
        return log_probs

    def _advance_states(self) -> np.ndarray:
        """Feed the steps appended since the last prediction, and return the logits of the last one."""
        *earlier_steps, last_step = self._steps[self._consumed_step_count :]
        for token_ids in earlier_steps:  # their logits are not needed, so skip the costly output projection
            _, self._states = self._run_forward(self._hidden_values, [token_ids], self._states)
        logits, self._states = self._run_forward(self._logit_values, [last_step], self._states)
        self._consumed_step_count = len(self._steps)
        return logits

    def _run_forward(
        self, targets: Sequence[ValueId], steps: list[np.ndarray], states: dict[str, np.ndarray]
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Return the first of `targets` at the last of `steps`, and the new states."""
        with self._model.lock:
            outputs, next_states = self._model.network.continue_sequences(
                targets, [np.column_stack(steps)], states, last_step_only=True
            )
        return outputs[0], next_states


def _get_output_projection_inputs(graph: Graph, logits: ValueId) -> Sequence[ValueId]:
    """Return the inputs of the layer that computes `logits`, or `logits` itself if that layer must see every step."""
    producer = graph.get_producer(logits)
    if producer and not producer.layer.carries_state:
        return producer.inputs
    return [logits]
