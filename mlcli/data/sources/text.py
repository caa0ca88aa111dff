"""Sources for character-level language models: their base class, and the source of continuous text."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple, Self

import numpy as np
from pydantic import Field, PrivateAttr, model_validator

from mlcli.config.fields import PositiveInt
from mlcli.data.dataset import IGNORE_INDEX, Dataset
from mlcli.data.description import DescriptionSection
from mlcli.data.metadata import RULES_VERSION, DatasetMetadata
from mlcli.data.normalization import InputScaler
from mlcli.data.recipes import Recipe, SuggestedField, create_language_model_recipe
from mlcli.data.sources.base import DataSource, PredictionInputs, Task, TrainingPlan
from mlcli.data.splits import DataRequirements, Splits, compute_fingerprint, require_unchanged_data
from mlcli.data.tokenizer import END_TOKEN, START_TOKEN, Tokenizer
from mlcli.errors import InputError, Location
from mlcli.utils.encoding import (
    ENCODING_DESCRIPTION,
    UNICODE_ENCODINGS,
    EncodingName,
    detect_encoding,
    open_binary,
    read_sample,
    read_text,
    sample_phrases,
)

MAX_FILE_BYTES = 500_000_000

_MAX_INSPECTED_FILES = 1000
_DEFAULT_LENGTH = 96
_BUCKET_WIDTH = 8  # sequences are padded to 8k + 1 tokens, a length that regular poems already have


class Corpus(NamedTuple):
    """The documents of each split, and the tokenizer fitted on the training split."""

    train: list[str]
    validation: list[str]
    test: list[str]
    tokenizer: Tokenizer


class LanguageModelSource(DataSource):
    """A source for next-token prediction: the labels are the inputs shifted by one position.

    A subclass implements `read_documents`, `split_corpus` and `tokenize_document`. There is a test split only if
    `data.test` is set.
    """

    fixed_task = Task.LANGUAGE_MODELING
    # Whether each document ends with END_TOKEN, so that generation can stop.
    has_end_token: ClassVar[bool] = False
    # The suffixes of the text files that are read in a directory.
    suffixes: ClassVar[tuple[str, ...]] = ()
    # How `split_corpus` chooses the held-out text, as `mlcli init` prints it.
    split_method: ClassVar[str] = "whole documents"

    length: PositiveInt | None = Field(
        default=None, description="The maximum sequence length, in characters. Defaults to 96."
    )
    encoding: EncodingName | None = Field(default=None, description=ENCODING_DESCRIPTION)

    def read_file(self, path: Path) -> str:
        """Decode a file. `encoding` applies to the files at `self.path`; others may also be in a Unicode encoding."""
        if self.encoding is None or (self.path is not None and path.is_relative_to(self.path)):
            return read_text(path, MAX_FILE_BYTES, encoding=self.encoding)
        return read_text(path, MAX_FILE_BYTES, legacy_encodings=[self.encoding])

    def read_documents(self, path: Path, location: Location | None = None) -> list[str]:
        """Read the documents in the file or directory `path`. `location` is where the config names it."""
        raise NotImplementedError

    def split_corpus(self, seed: int) -> Corpus:
        """Read the data, assign it to the splits, and fit the tokenizer."""
        raise NotImplementedError

    def tokenize_document(self, document: str, tokenizer: Tokenizer) -> Iterator[list[int]]:
        """Cut `document` into token sequences of at most `max_input_length + 1` tokens."""
        raise NotImplementedError

    def limit_sequences(self, train: Dataset, seed: int) -> Dataset:
        """Apply `data.limit` to the training sequences, unless `split_corpus` has applied it to the documents."""
        return train

    @property
    def max_characters(self) -> int:
        """The maximum number of characters that one sequence predicts."""
        return self.length or _DEFAULT_LENGTH

    @property
    def max_input_length(self) -> int:
        """The number of tokens in the longest input. Predicting END_TOKEN takes one more position."""
        return self.max_characters + 1 if self.has_end_token else self.max_characters

    @property
    def test_fraction(self) -> float:
        return self.test if isinstance(self.test, float) else 0.0

    def read_test_documents(self) -> list[str]:
        """Read the documents at `data.test`, or return an empty list if that is not a path."""
        if isinstance(self.test, Path):
            return self.read_documents(self.test, self.get_location("test"))
        return []

    def create_dataset(self, documents: Sequence[str], tokenizer: Tokenizer) -> Dataset | None:
        """Tokenize and pad `documents` to inputs and labels of shape (N, T). Return None if they have no text."""
        sequences = [
            np.array(token_ids, np.int32)
            for document in documents
            for token_ids in self.tokenize_document(document, tokenizer)
        ]
        if not sequences:
            return None
        input_lengths = np.array([len(sequence) - 1 for sequence in sequences])
        bucket_indices = (input_lengths - 1 + _BUCKET_WIDTH - 1) // _BUCKET_WIDTH  # ceil((length - 1) / width)
        padded_lengths = np.minimum(bucket_indices * _BUCKET_WIDTH + 1, self.max_input_length)

        tokens = np.full((len(sequences), padded_lengths.max() + 1), IGNORE_INDEX, np.int32)
        for row, sequence in zip(tokens, sequences, strict=True):
            row[: len(sequence)] = sequence
        inputs = np.where(tokens == IGNORE_INDEX, END_TOKEN, tokens)[:, :-1]  # an embedding requires valid token IDs
        return Dataset([inputs], tokens[:, 1:], lengths=padded_lengths, has_sequence_labels=True)

    def load_splits(
        self, seed: int, requirements: DataRequirements, stored_metadata: DatasetMetadata | None = None
    ) -> Splits:
        corpus = self.split_corpus(seed)
        tokenizer = corpus.tokenizer
        train = self.create_dataset(corpus.train, tokenizer)
        validation = self.create_dataset(corpus.validation, tokenizer)
        test = self.create_dataset(corpus.test, tokenizer)
        is_held_out_text_missing = (self.validation or self.test) and not (validation or test)
        if train is None or is_held_out_text_missing or not tokenizer.characters:
            hint = ", or set data.test=0 and data.validation=0" if tokenizer.characters else ""
            raise InputError(
                f"The text is too short for a training and a held-out split with validation={self.validation}. "
                f"Add more text{hint}.",
                self.get_location(),
            )
        train = self.limit_sequences(train, seed)
        inputs, labels = train.arrays
        fingerprint = compute_fingerprint(inputs, labels)
        require_unchanged_data(fingerprint, stored_metadata)
        metadata = DatasetMetadata(
            input_shape=(self.max_input_length,),
            label_shape=(self.max_input_length,),
            classes=None,
            input_scaler=InputScaler.create_identity(),
            fingerprint=fingerprint,
            vocabulary_size=len(tokenizer),
            characters=tokenizer.characters,
            rules_version=RULES_VERSION,
        )
        if stored_metadata and stored_metadata.rules_version == 1:
            return Splits(train, validation, test or validation, stored_metadata)
        methods = {"validation": self.split_method}
        if self.test_fraction:
            methods["test"] = self.split_method
        return Splits(train, validation, test, metadata, methods).store_sizes()

    def load_evaluation_data(self, path: Path, metadata: DatasetMetadata, split: str) -> Dataset:
        tokenizer = self.create_tokenizer(metadata)
        if tokenizer is None:
            raise InputError(f"data.source is {self.source}, but the run stores no vocabulary. Copy the run again.")
        dataset = self.create_dataset(self.read_documents(path), tokenizer)
        if dataset is None:
            raise InputError(f"{path} has no text.")
        return dataset

    def load_prediction_inputs(self, path: Path, metadata: DatasetMetadata) -> PredictionInputs:
        raise InputError("The run is a language model trained on text. Use `mlcli sample` or `mlcli poem --run`.")

    def create_tokenizer(self, metadata: DatasetMetadata) -> Tokenizer | None:
        if metadata.characters is None:
            return None
        return Tokenizer(metadata.characters, self.has_end_token)

    def plan_training(self) -> TrainingPlan:
        """Set `encoding` if all files that are not ASCII share a legacy one."""
        source = self
        encodings = list(self._sample_encodings())
        if len(encodings) == 1 and encodings[0] not in UNICODE_ENCODINGS:
            source = self.model_copy(update={"encoding": encodings[0]})
        splits = source.load_splits(0, DataRequirements(Task.CLASSIFICATION, has_token_inputs=True))
        return TrainingPlan(source, splits, "cross_entropy")

    def suggest_fields(self, metadata: DatasetMetadata) -> list[SuggestedField]:
        if self.encoding is None:
            return []
        sample = self._sample_encodings().get(self.encoding)
        return [SuggestedField("encoding", self.encoding, f"the text reads {sample!r}" if sample else "")]

    def describe_data(self, metadata: DatasetMetadata) -> list[DescriptionSection]:
        samples = self._sample_encodings()
        return [DescriptionSection("Encoding", list(samples.items()))] if samples else []

    def _sample_encodings(self) -> dict[str, str]:
        """Return a sample of the decoded text for each encoding among the files that are not ASCII."""
        samples: dict[str, str] = {}
        for path in find_text_files(self.path, self.suffixes, None) if self.path and self.suffixes else ():
            with open_binary(path) as file:
                phrases = sample_phrases(file)
            if phrases:
                encoding = self.encoding or detect_encoding(phrases, path)
                samples.setdefault(encoding, read_sample(path, encoding))
        return samples

    def suggest_recipe(self, plan: TrainingPlan) -> Recipe:
        return create_language_model_recipe(plan.splits)

    @model_validator(mode="after")
    def _reject_supervised_fields(self) -> Self:
        if self.augment:
            raise ValueError(f"source '{self.source}' does not support 'augment'")
        if self.task == "regress":
            raise ValueError(f"source '{self.source}' does not support task=regress")
        return self


class TextSource(LanguageModelSource):
    """Continuous text in .txt and .md files. The end of each file is held out."""

    kind = "text"
    is_generic = True
    suffixes = (".txt", ".md")
    split_method = "the end of each file"

    _keeps_carriage_returns: bool = PrivateAttr(default=False)

    @classmethod
    def recognizes_path(cls, path: Path) -> bool:
        return find_typical_file(path, cls.suffixes) is not None

    def read_documents(self, path: Path, location: Location | None = None) -> list[str]:
        documents = []
        for file in find_text_files(path, self.suffixes, location):
            text = self.read_file(file).replace("\r\n", "\n")
            documents.append(text if self._keeps_carriage_returns else text.replace("\r", "\n"))
        return documents

    def load_splits(
        self, seed: int, requirements: DataRequirements, stored_metadata: DatasetMetadata | None = None
    ) -> Splits:
        source = self.model_copy()
        # In a run of format 1, a lone carriage return is a character, and its fingerprint depends on that.
        source._keeps_carriage_returns = stored_metadata is not None and stored_metadata.rules_version == 1
        return super(TextSource, source).load_splits(seed, requirements, stored_metadata)

    def split_corpus(self, seed: int) -> Corpus:
        """Cut each document into consecutive training, validation and test parts."""
        test_documents = self.read_test_documents()
        documents = self.read_documents(self.locate_data(), self.get_location("path"))
        test_start = 1 - self.test_fraction
        validation_start = test_start - self.validation
        train = _slice_documents(documents, 0, max(validation_start, 0))
        validation = _slice_documents(documents, validation_start, test_start)
        test = test_documents or _slice_documents(documents, test_start, 1)
        return Corpus(train, validation, test, Tokenizer.fit(train))

    def tokenize_document(self, document: str, tokenizer: Tokenizer) -> Iterator[list[int]]:
        """Yield consecutive windows. Each starts with the last token of the previous one, or with START_TOKEN."""
        length = self.max_characters
        for start in range(0, len(document), length):
            if start == 0:
                yield [START_TOKEN, *tokenizer.encode(document[:length])]
            else:
                yield tokenizer.encode(document[start - 1 : start + length])

    def limit_sequences(self, train: Dataset, seed: int) -> Dataset:
        return train.select_subset(draw_random_indices(len(train), self.limit, seed))


def find_text_files(path: Path, suffixes: Sequence[str], location: Location | None) -> list[Path]:
    """Return `path` if it is a file, and otherwise the non-hidden files below it that have one of `suffixes`."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Specify a text file, or a directory of text files.", location)
    if not path.is_dir():
        return [path]
    files = sorted(file for file in path.rglob("[!.]*") if file.suffix.lower() in suffixes and file.is_file())
    if not files:
        raise InputError(f"{path} has no {' or '.join(suffixes)} files.", location)
    return files


def find_typical_file(path: Path, suffixes: Sequence[str]) -> Path | None:
    """Return the largest file at or below `path` that has one of `suffixes`, if most of the files there have one."""
    candidates = path.rglob("[!.]*") if path.is_dir() else [path]
    files = list(itertools.islice(filter(Path.is_file, candidates), _MAX_INSPECTED_FILES))
    matches = sorted(file for file in files if file.suffix.lower() in suffixes)
    if 2 * len(matches) <= len(files):
        return None
    return max(matches, key=lambda file: file.stat().st_size)


def draw_random_indices(count: int, limit: int | None, seed: int) -> np.ndarray:
    """Return at most `limit` random indices below `count`, in ascending order."""
    return np.sort(np.random.default_rng(seed).permutation(count)[:limit])


def _slice_documents(documents: Sequence[str], start_fraction: float, stop_fraction: float) -> list[str]:
    return [text[round(start_fraction * len(text)) : round(stop_fraction * len(text))] for text in documents]
