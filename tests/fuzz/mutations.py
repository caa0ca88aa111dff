"""Strategies that apply a few mutations to a valid input, which reaches deeper into a parser than random bytes do."""

import copy

from hypothesis import strategies as st

EDGE_NUMBERS = [0, 1, 2, 3, 7, -1, -2, 0.5, 0.999, 1.0, -0.5, 1e-45, 1e-320, 1e30, 1e308, 2**31 - 1, 2**63, 10**400]
PATH_STRINGS = ["", " ", ".", "..", "~", "a"]
EDGE_STRINGS = [*PATH_STRINGS, "a.b", "$a", "[/]", "\0", "\n", "\ud800", "²", "春", "x" * 300, "input", "label"]
EDGE_BYTES = [b"\0", b"\xff", b"\0" * 4, b"\xff" * 4, b"\x7f\xff\xff\xff", b"\0\0\xc0\x7f", b"-", b"9" * 9]

# Relative frequencies.
TREE_MUTATIONS = {"perturb": 6, "edge_value": 4, "edge_number": 3, "delete": 1, "copy": 1, "insert": 1}
SEQUENCE_MUTATIONS = {"replace": 3, "overwrite": 3, "repeat": 3, "delete": 1, "truncate": 1}

edge_values = st.one_of(
    st.sampled_from(EDGE_NUMBERS),
    st.sampled_from(EDGE_STRINGS),
    st.sampled_from([None, True, False, float("nan"), float("inf"), [], {}, [[]], {"a": 1}, [None]]),
    st.lists(st.sampled_from(EDGE_NUMBERS + PATH_STRINGS), min_size=1, max_size=4),
).map(copy.deepcopy)

# Hypothesis's own choices favor the first item. These generators choose uniformly, from a seed that it draws.
_uniform_rngs = st.randoms(use_true_random=True)


def list_keys(node):
    """Return the keys of a dict, the indices of a list, or nothing for a scalar."""
    if isinstance(node, dict):
        return list(node)
    if isinstance(node, list):
        return list(range(len(node)))
    return []


def iterate_entries(tree):
    """Yield (container, key) for every value in nested dicts and lists."""
    for key in list_keys(tree):
        yield tree, key
        yield from iterate_entries(tree[key])


def _choose_mutation(rng, frequencies):
    return rng.choices(list(frequencies), weights=frequencies.values())[0]


def _perturb_number(rng, entries):
    """Replace a number or boolean among `entries`, if there is one, by a nearby value. The result is often valid."""
    numeric_entries = [(container, key) for container, key in entries if isinstance(container[key], int | float)]
    if not numeric_entries:
        return
    container, key = rng.choice(numeric_entries)
    match container[key]:
        case bool(value):
            container[key] = not value
        case int(value):
            container[key] = value + rng.choice([-1, 1, 2])
        case float(value):
            container[key] = value * rng.choice([0.5, 2])


@st.composite
def mutate_tree(draw, original):
    """Generate copies of nested dicts and lists in which one or two entries are changed, deleted or inserted."""
    tree = copy.deepcopy(original)
    rng = draw(_uniform_rngs)
    for _ in range(rng.choice([1, 1, 2])):
        entries = list(iterate_entries(tree))
        if not entries:
            break
        container, key = rng.choice(entries)
        source_container, source_key = rng.choice(entries)
        source_value = copy.deepcopy(source_container[source_key])
        match _choose_mutation(rng, TREE_MUTATIONS):
            case "perturb":
                _perturb_number(rng, entries)
            case "edge_value":
                container[key] = draw(edge_values)
            case "edge_number":
                container[key] = rng.choice(EDGE_NUMBERS)
            case "delete":
                del container[key]
            case "copy":
                container[key] = source_value
            case "insert" if isinstance(container, list):
                container.append(copy.deepcopy(container[key]))
            case "insert":
                new_key = rng.choice([str(source_key), *EDGE_STRINGS])
                container[new_key] = source_value
    return tree


@st.composite
def _mutate_sequence(draw, original, tokens):
    """Generate copies of a str or bytes with one to four mutated spans. New content is drawn from `tokens`."""
    content = original
    rng = draw(_uniform_rngs)
    for _ in range(rng.randint(1, 4)):
        max_start = rng.choice([16, 160, len(content), len(content)])  # half of the mutations target the header
        start = rng.randint(0, min(max_start, len(content)))
        end = start + rng.choice([0, 1, 2, 8, 40])
        prefix = content[:start]
        suffix = content[end:]
        match _choose_mutation(rng, SEQUENCE_MUTATIONS):
            case "replace":
                content = prefix + draw(tokens) + suffix
            case "overwrite":
                token = draw(tokens)
                content = prefix + token + content[start + len(token) :]
            case "repeat":
                content = prefix + content[start:end] * 9 + suffix
            case "delete":
                content = prefix + suffix
            case "truncate":
                content = prefix
    return content


@st.composite
def _flip_bit(draw, original):
    """Generate copies of `original` with one bit flipped. They pass the length checks that stop most mutations."""
    content = bytearray(original)
    rng = draw(_uniform_rngs)
    if content:
        content[rng.randrange(len(content))] ^= 1 << rng.randrange(8)
    return bytes(content)


def mutate_bytes(original):
    tokens = st.sampled_from(EDGE_BYTES) | st.binary(min_size=1, max_size=3)
    return _mutate_sequence(original, tokens) | _flip_bit(original)


def mutate_text(original, tokens):
    """`tokens` is the fuzzing dictionary: strings that have a meaning in the format."""
    return _mutate_sequence(original, st.sampled_from(tokens) | st.text(max_size=2))
