"""NumPy functions that have no vector instruction, written with those that have one.

Each has a relative error below 3e-7 in float32.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

_ROUNDING_MAGIC = 1.5 * 2**23  # adding it rounds a float32 to an integer, which lands in the low mantissa bits
_LN2_HIGH = 0.693359375  # few enough bits that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_EXP_LIMIT = 88.0
_EXP_COEFFICIENTS = (1, 1, 0.499992303, 0.166671154, 0.0418903316, 0.00831250133)  # minimax for |r| ≤ ln 2 / 2
_EXPONENT_BIAS = 127
_MANTISSA_BITS = 23
_MANTISSA_MASK = 0x007FFFFF
_ONE_BITS = 0x3F800000
_SQRT_HALF_BITS = 0x3F3504F3


def _evaluate_polynomial(x: Any, coefficients: Sequence[float]) -> Any:
    """c₀ + c₁x + c₂x² + …, by Horner's method."""
    total: Any = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _reduce_exp_range(x: Any) -> tuple[Any, Any]:
    """Return 2ⁿ and r, where x = n ln 2 + r and |r| ≤ ln 2 / 2. At the lower limit, the bits of 2ⁿ are those of 0."""
    x = np.minimum(np.maximum(x, -_EXP_LIMIT), _EXP_LIMIT)
    shifted = x * (1 / math.log(2)) + (_ROUNDING_MAGIC + _EXPONENT_BIAS)
    n = shifted - (_ROUNDING_MAGIC + _EXPONENT_BIAS)
    power_of_two = (shifted.view(np.uint32) << _MANTISSA_BITS).view(np.float32)
    return power_of_two, x - n * _LN2_HIGH - n * _LN2_LOW


def exp(x: Any) -> Any:
    power_of_two, r = _reduce_exp_range(x)
    return power_of_two * _evaluate_polynomial(r, _EXP_COEFFICIENTS)


def expm1(x: Any) -> Any:
    power_of_two, r = _reduce_exp_range(x)
    expm1_r = r * _evaluate_polynomial(r, [1 / math.factorial(k) for k in range(1, 8)])
    return power_of_two * expm1_r + (power_of_two - 1)


def tanh(x: Any) -> Any:
    expm1_2x = expm1(np.minimum(x + x, 40.0))
    return expm1_2x / (expm1_2x + 2)


def log(x: Any) -> Any:
    # x = 2ⁿm with √½ ≤ m < √2, and ln m = 2 artanh s for s = (m - 1) / (m + 1)
    bits = x.view(np.uint32) + (_ONE_BITS - _SQRT_HALF_BITS)
    n = (bits >> _MANTISSA_BITS) - float(_EXPONENT_BIAS)
    m = ((bits & _MANTISSA_MASK) + _SQRT_HALF_BITS).view(np.float32)
    s = (m - 1) / (m + 1)
    result = n * math.log(2) + s * _evaluate_polynomial(s * s, [2 / k for k in (1, 3, 5, 7, 9)])
    is_positive_finite = (x > 0) & (x < math.inf)
    special_result = np.where(x == 0, -math.inf, np.sqrt(x))  # sqrt gives NaN below 0, and passes on inf and NaN
    return np.where(is_positive_finite, result, special_result)


def log1p(x: Any) -> Any:
    # ln(1 + x) = ln u + (x - (u - 1)) / u for u = fl(1 + x): the second term restores what rounding dropped
    rounded = 1 + x
    return np.log(rounded) + np.where((x > -1) & (x < 1), (x - (rounded - 1)) / rounded, 0)


APPROXIMATIONS: dict[str, Callable[..., Any]] = {
    "exp": exp,
    "expm1": expm1,
    "tanh": tanh,
    "log": log,
    "log1p": log1p,
    "square": lambda x: x * x,
    "sign": lambda x: np.where(x > 0, 1, np.where(x < 0, -1.0, x)),
}
