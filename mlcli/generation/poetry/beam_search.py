"""Constrained stochastic beam search for regulated poems.

Each poem has a beam of `BEAM_WIDTH` hypotheses. At every position, each hypothesis samples one token from the model's
distribution, with the tokens that violate a tone or rhyme constraint masked out. After each line, the beam is pruned to
its best hypotheses and refilled with copies of them.

Shapes use N for the number of hypotheses of all poems, and V for the size of the vocabulary.
"""

from typing import NamedTuple

import numpy as np

from mlcli.data.sources.poems import get_line_punctuation
from mlcli.errors import InputError
from mlcli.generation.poetry.prosody import TONE_PATTERNS, PoemForm, Tone, TonePattern, can_isolate_level_tone
from mlcli.generation.poetry.request import PoemRequest
from mlcli.generation.poetry.rhymes import load_rhyme_table
from mlcli.generation.poetry.vocabulary import PoemVocabulary
from mlcli.generation.sampling import IncrementalDecoder, sample_top_p
from mlcli.model import Model

BEAM_WIDTH = 8
_PRUNED_BEAM_WIDTH = 2

_NO_RHYME_GROUP = -1  # before a hypothesis's first rhyme; as an index it selects the last rhyme mask
_REPETITION_PENALTY = 12.0  # in nats; so large that a character repeats only if nothing else fits
_REDUPLICATION_PENALTY = 1.0  # for the second character of a reduplicated word such as 悠悠
_RARITY_WEIGHT = 0.35  # scoring by likelihood alone would select the most generic hypothesis
_FIRST_LINE_RHYME_PROBABILITY = {5: 0.2, 7: 0.85}  # by line length, approximately as in Tang poems


class FixedToken(NamedTuple):
    """A character that the request fixes with `start` or `acrostic`."""

    token_id: int
    character: str  # in traditional script; the token may be the unknown token


class Hypothesis(NamedTuple):
    token_ids: list[int]  # without punctuation
    rhyme_group: str | None
    tone_pattern: TonePattern


class BeamSearch:
    """Decodes several poems of one form in one batch. Poem p has rows `p * BEAM_WIDTH` to `(p + 1) * BEAM_WIDTH`.

    Args:
        fixed_tokens: The fixed characters, by offset: `line_index * line_length + position`.
        poem_count: The number of independent beams.
    """

    def __init__(
        self,
        model: Model,
        vocabulary: PoemVocabulary,
        form: PoemForm,
        fixed_tokens: dict[int, FixedToken],
        request: PoemRequest,
        poem_count: int,
        rng: np.random.Generator,
    ) -> None:
        hypothesis_count = poem_count * BEAM_WIDTH
        self._vocabulary = vocabulary
        self._form = form
        self._fixed_tokens = fixed_tokens
        self._request = request
        self._rng = rng
        self._rows = np.arange(hypothesis_count)
        self._first_beam_rows = self._rows[::BEAM_WIDTH]
        # Token IDs are sorted by descending frequency.
        self._rarity_bonuses = _RARITY_WEIGHT * np.log(np.arange(len(vocabulary)) + 10)

        # The constraints. All hypotheses of a poem share its tone pattern.
        max_rhyme_count = form.line_count // 2 + 1
        self._rhyme_masks, self._rhyme_group_by_token = vocabulary.build_rhyme_masks(max_rhyme_count)
        self._pattern_tones = _build_pattern_tones(form)
        pattern_probabilities = _compute_pattern_probabilities(form, self._pattern_tones, fixed_tokens)
        poem_pattern_indices = rng.choice(len(TONE_PATTERNS), poem_count, p=pattern_probabilities)
        self._pattern_indices = np.repeat(poem_pattern_indices, BEAM_WIDTH)

        # The state of each hypothesis.
        self._decoder = IncrementalDecoder(model, hypothesis_count)
        self._token_ids = np.zeros((hypothesis_count, form.line_count, form.line_length), int)
        self._scores = np.zeros(hypothesis_count)
        self._rhyme_groups = np.full(hypothesis_count, self._get_requested_rhyme_group())
        self._penalties = np.zeros((hypothesis_count, len(vocabulary)), np.float32)
        fixed_ids = [fixed_token.token_id for fixed_token in fixed_tokens.values()]
        self._penalties[:, vocabulary.variant_ids[fixed_ids]] = _REPETITION_PENALTY

    def run(self) -> list[Hypothesis]:
        """Decode all lines and return the best hypothesis of each poem.

        Raises:
            InputError: If every hypothesis of some poem violates a constraint.
        """
        for line_index in range(self._form.line_count):
            if line_index > 0:
                self._prune_beams()
                self._append_punctuation(line_index - 1)
            for position in range(self._form.line_length):
                self._extend_hypotheses(line_index, position)
            self._reject_repeated_line(line_index)

        best_rows = self._first_beam_rows + self._scores.reshape(-1, BEAM_WIDTH).argmax(axis=1)
        if np.isinf(self._scores[best_rows]).any():
            raise InputError(
                "The model's vocabulary has too few fitting characters to satisfy the tone and rhyme constraints. "
                "Try a shorter form, another rhyme, or --free."
            )
        return [self._get_hypothesis(row) for row in best_rows]

    def _get_requested_rhyme_group(self) -> int:
        if self._request.rhyme is None:
            return _NO_RHYME_GROUP
        return self._vocabulary.rhyme_group_names.index(load_rhyme_table().find_group(self._request.rhyme))

    def _get_hypothesis(self, row: int) -> Hypothesis:
        group_index = self._rhyme_groups[row]
        rhyme_group = None if group_index == _NO_RHYME_GROUP else self._vocabulary.rhyme_group_names[group_index]
        return Hypothesis(self._token_ids[row].ravel().tolist(), rhyme_group, TONE_PATTERNS[self._pattern_indices[row]])

    def _prune_beams(self) -> None:
        """Refill each beam with copies of its `_PRUNED_BEAM_WIDTH` best hypotheses."""
        ranking = np.argsort(-self._scores.reshape(-1, BEAM_WIDTH), axis=1, kind="stable")
        parent_indices = np.tile(ranking[:, :_PRUNED_BEAM_WIDTH], BEAM_WIDTH // _PRUNED_BEAM_WIDTH)
        parent_rows = (self._first_beam_rows[:, None] + parent_indices).ravel()
        self._decoder.select_sequences(parent_rows)
        self._token_ids = self._token_ids[parent_rows]
        self._scores = self._scores[parent_rows]
        self._rhyme_groups = self._rhyme_groups[parent_rows]
        self._penalties = self._penalties[parent_rows]

    def _append_punctuation(self, line_index: int) -> None:
        """Feed the model the punctuation that ends a line, if its vocabulary has it. It is not scored."""
        if token_id := self._vocabulary.tokenizer.token_ids.get(get_line_punctuation(line_index)):
            self._decoder.append_tokens(token_id)

    def _extend_hypotheses(self, line_index: int, position: int) -> None:
        """Append the fixed token or a sampled one to each hypothesis, and update its score."""
        log_probs = self._decoder.predict_log_probs()[:, : len(self._vocabulary)]
        must_rhyme = self._get_rhyme_constraint(line_index, position)
        is_first_rhyme = must_rhyme & (self._rhyme_groups == _NO_RHYME_GROUP)

        if fixed_token := self._fixed_tokens.get(line_index * self._form.line_length + position):
            token_ids = np.full(len(self._rows), fixed_token.token_id)
            if group_names := load_rhyme_table().get_groups(fixed_token.character):
                self._rhyme_groups[is_first_rhyme] = self._vocabulary.rhyme_group_names.index(group_names[0])
        else:
            token_ids = self._sample_tokens(log_probs, self._get_tone_constraint(line_index, position), must_rhyme)
            self._rhyme_groups[is_first_rhyme] = self._rhyme_group_by_token[token_ids[is_first_rhyme]]

        # The cap at 0 keeps fixed compounds such as 惆怅 from earning a bonus for a second character that is certain.
        self._scores += np.minimum(log_probs[self._rows, token_ids] + self._rarity_bonuses[token_ids], 0)
        self._token_ids[:, line_index, position] = token_ids
        self._decoder.append_tokens(token_ids)
        self._update_penalties(line_index, position)

    def _get_rhyme_constraint(self, line_index: int, position: int) -> np.ndarray:
        """Return (N,) whether the token at this position must be a rhyme word."""
        if self._request.free or position < self._form.line_length - 1:
            return np.zeros(len(self._rows), bool)
        pattern_rhymes = np.array([pattern.is_rhyming_line(line_index) for pattern in TONE_PATTERNS])
        return pattern_rhymes[self._pattern_indices]

    def _get_tone_constraint(self, line_index: int, position: int) -> np.ndarray:
        """Return (N,) the `Tone` that the token at this position must have."""
        if self._request.free:
            return np.full(len(self._rows), Tone.EITHER)
        required_tones = self._pattern_tones[self._pattern_indices, line_index, position]
        if position == self._form.line_length - 3:
            # The second ⊙ of ⊙平⊙仄平 must be level unless the first one is.
            line_tones = self._pattern_tones[:, line_index]
            pattern_can_isolate = np.array([can_isolate_level_tone(list(tones)) for tones in line_tones])
            earlier_tones = self._vocabulary.tones[self._token_ids[:, line_index, position - 2]]
            required_tones[pattern_can_isolate[self._pattern_indices] & (earlier_tones != Tone.LEVEL)] = Tone.LEVEL
        return required_tones

    def _sample_tokens(self, log_probs: np.ndarray, required_tones: np.ndarray, must_rhyme: np.ndarray) -> np.ndarray:
        """Sample (N,) tokens under the constraints, and subtract their repetition penalties from the scores.

        A hypothesis for which every token is masked gets the score -inf.
        """
        logits = self._vocabulary.tone_masks[required_tones]  # (N, V), a copy
        logits += log_probs
        logits -= self._penalties
        is_repetition = self._penalties[must_rhyme] == _REPETITION_PENALTY  # a rhyme word must never repeat
        logits[must_rhyme] += np.where(is_repetition, -np.inf, self._rhyme_masks[self._rhyme_groups[must_rhyme]])

        token_ids = sample_top_p(logits, self._request, self._rng)
        self._scores[np.isinf(logits[self._rows, token_ids])] = -np.inf
        self._scores -= self._penalties[self._rows, token_ids]
        return token_ids

    def _update_penalties(self, line_index: int, position: int) -> None:
        """Penalize later uses of the tokens just appended and of their variants.

        At the start of a metrical foot the full penalty is delayed by one step, which allows a reduplicated word.
        """
        line_token_ids = self._token_ids[:, line_index]
        token_ids = line_token_ids[:, position]
        current_penalties = self._penalties[self._rows, token_ids]
        self._penalties[self._rows, token_ids] = np.maximum(current_penalties, _REDUPLICATION_PENALTY)

        last_position = self._form.line_length - 1
        starts_foot = position < last_position and (position % 2 == 0 or position == last_position - 1)
        if position > 0:
            self._apply_repetition_penalty(line_token_ids[:, position - 1])
        if not starts_foot:
            self._apply_repetition_penalty(token_ids)

    def _apply_repetition_penalty(self, token_ids: np.ndarray) -> None:
        self._penalties[self._rows[:, None], self._vocabulary.variant_ids[token_ids]] = _REPETITION_PENALTY

    def _reject_repeated_line(self, line_index: int) -> None:
        """Give the score -inf to hypotheses whose line repeats an earlier one, unless its last token is fixed."""
        last_offset = (line_index + 1) * self._form.line_length - 1
        if last_offset in self._fixed_tokens:
            return
        lines = self._vocabulary.canonical_ids[self._token_ids[:, : line_index + 1]]  # (N, lines, line_length)
        equals_last_line = (lines[:, :-1] == lines[:, -1:]).all(axis=2)
        self._scores[equals_last_line.any(axis=1)] = -np.inf


def _build_pattern_tones(form: PoemForm) -> np.ndarray:
    """Return (patterns, line_count, line_length) the required `Tone` at each position under each tone pattern."""
    return np.array(
        [
            [pattern.get_line_tones(line_index, form.line_length) for line_index in range(form.line_count)]
            for pattern in TONE_PATTERNS
        ]
    )


def _compute_pattern_probabilities(
    form: PoemForm, pattern_tones: np.ndarray, fixed_tokens: dict[int, FixedToken]
) -> np.ndarray:
    """Return the prior over tone patterns, restricted to those that the fixed characters violate least."""
    violation_costs = np.zeros(len(TONE_PATTERNS))
    for offset, fixed_token in fixed_tokens.items():
        line_index, position = divmod(offset, form.line_length)
        tone = load_rhyme_table().get_usual_tone(fixed_token.character) or Tone.EITHER
        is_violated = (pattern_tones[:, line_index, position] & tone) == 0
        cost = 1 if position == form.line_length - 3 else 2  # the third position from the end is the least strict
        violation_costs[is_violated] += cost

    rhyme_probability = _FIRST_LINE_RHYME_PROBABILITY[form.line_length]
    first_line_rhymes = [pattern.first_line_rhymes for pattern in TONE_PATTERNS]
    weights = np.where(first_line_rhymes, rhyme_probability, 1 - rhyme_probability)
    weights[violation_costs > violation_costs.min()] = 0
    return weights / weights.sum()
