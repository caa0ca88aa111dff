import contextlib

from mlcli.config.registry import is_built_in

# Six lines, so that text appended to it starts on line 7.
MODEL_YAML = """\
model:
  input: [1, 8, 8]
  layers:
    - conv2d: 4
    - flatten
    - dense: {units: 3, name: head}
"""


def create_model_yaml(*layer_specs):
    """Create a `model` section for (4, 8, 8) inputs whose first layer is on line 4."""
    return "model:\n  input: [4, 8, 8]\n  layers:\n" + "".join(f"    - {spec}\n" for spec in layer_specs)


@contextlib.contextmanager
def isolate_registry(family):
    """On exit, unregister the user classes that were defined in the block and restore those that they replaced."""
    registry = family.registry
    original_classes = dict(registry)
    try:
        yield
    finally:
        # A built-in class that was first imported in the block would never be registered again.
        built_in_classes = {name: cls for name, cls in registry.items() if is_built_in(cls)}
        registry.clear()
        registry.update(original_classes | built_in_classes)
