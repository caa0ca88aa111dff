"""The search space of a sweep, parsed from `KEY=A,B`, `KEY=LOW..HIGH` and `KEY=log:LOW..HIGH` arguments."""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

import yaml

from mlcli.errors import InputError, Location

MAX_TRIALS = 1000
_MAX_DRAWS_PER_TRIAL = 50  # after this many, a small space counts as exhausted
_NUMBER_PATTERN = r"[-+]?(?:\d+(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?"
_RANGE_PATTERN = re.compile(rf"(?P<log>log:)?(?P<low>{_NUMBER_PATTERN})\.\.(?P<high>{_NUMBER_PATTERN})")


@dataclass(frozen=True)
class NumericRange:
    """A uniform or log-uniform distribution over [low, high]."""

    low: float
    high: float
    is_logarithmic: bool
    is_integer: bool

    def sample(self, rng: Random) -> str:
        """Draw a value, formatted for an override. Floats are rounded to three significant digits."""
        low = self.low
        high = self.high + 1 if self.is_integer else self.high  # so that flooring can yield `self.high`
        fraction = rng.random()
        value = low * (high / low) ** fraction if self.is_logarithmic else low + (high - low) * fraction
        if self.is_integer:
            return str(math.floor(value))
        rounded = float(f"{value:.3g}")
        return str(min(max(rounded, low), high))


type SearchSpace = dict[str, list[str] | NumericRange]  # the candidate values by config key
type SearchPoint = dict[str, str]  # one value by config key, as override text


def parse_search_space(arguments: Sequence[str]) -> SearchSpace:
    space: SearchSpace = {}
    for argument in arguments:
        location = Location(f"the argument '{argument}'")
        key, _, values_text = argument.partition("=")
        key = key.strip()
        values_text = values_text.strip()
        if not key or not key.isprintable() or not values_text:
            raise InputError("Expected a key and its values, as in train.lr=1e-3,3e-3.", location)
        if key in space:
            raise InputError(f"{key} is given twice. List all its values once, as in {key}=A,B.", location)
        if range_match := _RANGE_PATTERN.fullmatch(values_text):
            space[key] = _parse_range(range_match, location)
        else:
            space[key] = _parse_choices(values_text, location)
    return space


def find_varied_keys(space: SearchSpace) -> list[str]:
    """Return the keys that have more than one possible value."""
    return [key for key, values in space.items() if isinstance(values, NumericRange) or len(values) > 1]


def expand_grid(space: SearchSpace) -> list[SearchPoint]:
    """Return every combination of the listed values."""
    choices = []
    for key, values in space.items():
        if isinstance(values, NumericRange):
            raise InputError(f"{key} has a range, which a grid cannot cover. Add --random N, or list values as A,B.")
        choices.append(values)
    trial_count = math.prod(map(len, choices))
    if trial_count > MAX_TRIALS:
        raise InputError(f"The grid has {trial_count:,} trials, and the limit is {MAX_TRIALS:,}. Use --random N.")
    return [dict(zip(space, combination, strict=True)) for combination in itertools.product(*choices)]


def sample_points(space: SearchSpace, count: int, seed: int) -> list[SearchPoint]:
    """Draw up to `count` distinct points. The result for a larger `count` begins with the same points."""
    if not 1 <= count <= MAX_TRIALS:
        raise InputError(f"--random is the number of trials, and must be from 1 to {MAX_TRIALS:,}, not {count}.")
    rngs = {key: Random(f"{seed} {key}") for key in space}  # one per key, so that the order of the keys has no effect
    points_by_values: dict[tuple[str, ...], SearchPoint] = {}
    for _ in range(count * _MAX_DRAWS_PER_TRIAL):
        point = {key: _sample_value(values, rngs[key]) for key, values in space.items()}
        points_by_values[tuple(point.values())] = point
        if len(points_by_values) == count:
            break
    return list(points_by_values.values())


def _sample_value(values: list[str] | NumericRange, rng: Random) -> str:
    if isinstance(values, NumericRange):
        return values.sample(rng)
    return rng.choice(values)


def _parse_range(range_match: re.Match[str], location: Location) -> NumericRange:
    low = float(range_match["low"])
    high = float(range_match["high"])
    is_logarithmic = range_match["log"] is not None
    if not -math.inf < low < high < math.inf:
        raise InputError(f"A range needs finite bounds with low < high; got low={low:g}, high={high:g}.", location)
    if is_logarithmic and low <= 0:
        raise InputError(f"A logarithmic range must start above 0, as in log:1e-4..1e-2; got low={low:g}.", location)
    is_integer = all(range_match[bound].lstrip("+-").isdecimal() for bound in ("low", "high"))
    return NumericRange(low, high, is_logarithmic, is_integer)


def _parse_choices(values_text: str, location: Location) -> list[str]:
    """Return the distinct values as typed. The YAML parser finds the commas that are outside brackets and quotes."""
    sequence_text = f"[{values_text}]"
    try:
        node = yaml.compose(sequence_text, yaml.SafeLoader)
    except yaml.YAMLError, RecursionError:
        node = None
    if not isinstance(node, yaml.SequenceNode) or not node.value:
        raise InputError("Cannot parse the list of values. Check the commas, brackets and quotes.", location)
    choices = [sequence_text[item.start_mark.index : item.end_mark.index] for item in node.value]
    if any(_RANGE_PATTERN.fullmatch(choice) for choice in choices):
        raise InputError("A key takes either one range or a list of values. Remove one of them.", location)
    return list(dict.fromkeys(choices))
