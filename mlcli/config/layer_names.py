"""Default names of unnamed layers. They are part of every checkpoint key, so the rule must not change."""

import collections
from collections.abc import Iterable


def assign_layer_names(layers: Iterable[tuple[str, str | None]]) -> list[str]:
    """Name the layers of one container.

    An unnamed layer is `<kind>_<n>`, where n counts from 0 among the unnamed layers of that kind.

    Args:
        layers: For each layer in order, its kind (or the name of its block) and its explicit name or None.

    Returns:
        One name per layer. Duplicates are not detected.
    """
    unnamed_counts: collections.Counter[str] = collections.Counter()
    names = []
    for kind, explicit_name in layers:
        if explicit_name:
            names.append(explicit_name)
        else:
            names.append(f"{kind}_{unnamed_counts[kind]}")
            unnamed_counts[kind] += 1
    return names
