"""Choosing among the traditional characters that one simplified character stands for, such as 干, 乾 and 幹.

OpenCC's phrases are modern, so the model, which has read the classical usage, scores the alternatives in context.
"""

import re

import numpy as np

from mlcli.generation.poetry.script import find_phrase_conversions, has_traditional_characters, to_traditional
from mlcli.generation.poetry.vocabulary import PoemVocabulary
from mlcli.generation.sampling import IncrementalDecoder
from mlcli.model import Model

# Simplified characters whose traditional forms are different words, not only different spellings. Model-labelled.
_MERGED_CHARACTERS = frozenset(
    "干发里后几余台征钟斗谷云松系历复只丰丑仆咸冲郁朴姜获并舍卷御范制曲面于秋千尽向欲叶游回须合才帘梁机幸坛彩周采"
    "志荡苹致蒙雕饥升术卜筑戚注辟昆凶准克凄咽挽奸冬夸洒累表出家借困胡划汇伙据蜡脏纤签适宁朱沈涂岳佣折症种当党万"
)
_BEAM_WIDTH = 16
# OpenCC's choice stands unless the model prefers another by this many nats. It is more reliable within a known phrase.
_DEFAULT_FORM_BONUS = 1.0
_PHRASE_BONUS = 8.0
_CLASSICAL_PHRASE_PATTERN = re.compile("不干|征人")  # OpenCC has 不幹 and 徵人, which are other words


def convert_prompt(prompt: str, model: Model, vocabulary: PoemVocabulary) -> str:
    """Return the beginning of a poem in traditional characters. A prompt that contains any is returned unchanged."""
    if has_traditional_characters(prompt):
        return prompt
    converted_prompt = to_traditional(prompt)
    if not vocabulary.is_traditional or _MERGED_CHARACTERS.isdisjoint(prompt):
        return converted_prompt

    masked_prompt = _CLASSICAL_PHRASE_PATTERN.sub(lambda match: "，" * len(match[0]), prompt)
    phrase_flags = find_phrase_conversions(masked_prompt)
    decoder = IncrementalDecoder(model, 1)
    hypotheses = [""]
    scores = np.zeros(1)
    for simplified, converted, is_in_phrase in zip(prompt, converted_prompt, phrase_flags, strict=True):
        variants = vocabulary.get_variants(simplified) if simplified in _MERGED_CHARACTERS else ""
        candidates = "".join(dict.fromkeys(converted + variants))
        token_ids = np.array(vocabulary.encode(candidates))
        candidate_scores = scores[:, None] + decoder.predict_log_probs()[:, token_ids]  # (hypotheses, candidates)
        candidate_scores[:, 0] += _PHRASE_BONUS if is_in_phrase else _DEFAULT_FORM_BONUS

        best_indices = np.argsort(-candidate_scores, axis=None, kind="stable")[:_BEAM_WIDTH]
        rows, columns = np.unravel_index(best_indices, candidate_scores.shape)
        hypotheses = [hypotheses[row] + candidates[column] for row, column in zip(rows, columns, strict=True)]
        scores = candidate_scores[rows, columns]
        decoder.select_sequences(rows)
        decoder.append_tokens(token_ids[columns])
    return hypotheses[0]
