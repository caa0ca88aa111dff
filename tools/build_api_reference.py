"""Generate docs/api.md from the signatures and docstrings of the public API.

Run it in an environment with the `dev` extra: python tools/build_api_reference.py
"""

import textwrap
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import griffe

ROOT = Path(__file__).resolve().parent.parent
PAGE_PATH = ROOT / "docs" / "api.md"
LINE_WIDTH = 120


@dataclass(frozen=True)
class Entry:
    """A function or class on the page.

    Attributes:
        path: The dotted name under which users import it.
        members: The methods and properties to document. None selects all that are public and have a docstring.
        excluded_members: The members to omit from that default selection.
        show_defaults: Whether to show the default values of attributes, because users set them.
        show_fields: Whether to list the fields of a class whose docstring describes none.
        show_inherited: Whether to document the members of its base classes as its own.
        show_constructor: False for a class that only mlcli instantiates.
    """

    path: str
    members: tuple[str, ...] | None = None
    excluded_members: tuple[str, ...] = ()
    show_defaults: bool = False
    show_fields: bool = True
    show_inherited: bool = False
    show_constructor: bool = True


STABLE_OPERATIONS = (
    "map", "reduce", "sum", "matmul", "copy", "fill", "empty", "reshape", "constant", "python",
    "conv2d", "conv2d_input_gradient", "conv2d_weight_gradient",
)  # fmt: skip

SECTIONS = {
    "Models": [
        Entry(
            "mlcli.Model",
            excluded_members=("build_from_graph", "compile_from_config", "graph", "network", "trainer"),
            show_inherited=True,
        ),
        Entry("mlcli.Sequential"),
        Entry("mlcli.model.summary.ModelSummary"),
        Entry("mlcli.Callback"),
        Entry("mlcli.training.state.Progress", ("batch", "total_steps", "best_epoch", "get_validation_scores")),
    ],
    "Runs": [
        Entry("mlcli.generate_config"),
        Entry("mlcli.workflows.scaffold.GeneratedConfig"),
        Entry("mlcli.copy_shipped_configs"),
        Entry("mlcli.train"),
        Entry("mlcli.resume"),
        Entry("mlcli.Workers", (), show_defaults=True),
        Entry("mlcli.workflows.train.RunContext"),
        Entry("mlcli.workflows.train.TrainResult"),
        Entry("mlcli.sweep"),
        Entry("mlcli.sweeps.runner.TrialResult"),
        Entry("mlcli.load"),
        Entry("mlcli.evaluate"),
        Entry("mlcli.workflows.evaluate.Evaluation"),
        Entry("mlcli.training.class_scores.ClassScores"),
        Entry("mlcli.training.class_scores.LabelScores"),
        Entry("mlcli.predict"),
        Entry("mlcli.workflows.predict.Predictions", show_constructor=False),
        Entry("mlcli.pack_run"),
    ],
    "Experiments": [
        Entry("mlcli.list_runs"),
        Entry("mlcli.runs.summary.RunSummary"),
        Entry("mlcli.compare_runs"),
        Entry("mlcli.runs.comparison.Comparison"),
        Entry("mlcli.write_report"),
    ],
    "Configs and datasets": [
        Entry("mlcli.summarize_config"),
        Entry("mlcli.list_layers"),
        Entry("mlcli.build_config_schema"),
        Entry("mlcli.list_datasets"),
        Entry("mlcli.fetch_dataset"),
        Entry("mlcli.add_dataset"),
    ],
    "Benchmarks": [
        Entry("mlcli.benchmark_model"),
        Entry("mlcli.bench.model.ModelProfile", ()),
        Entry("mlcli.benchmark_matmul"),
        Entry("mlcli.bench.matmul.MatmulProblem", (), show_defaults=True),
        Entry("mlcli.benchmark_convolution"),
        Entry("mlcli.bench.convolution.ConvolutionProblem", (), show_defaults=True),
    ],
    "Text generation": [
        Entry("mlcli.sample"),
        Entry("mlcli.write_poems"),
        Entry("mlcli.generation.poetry.generator.Poem"),
    ],
    "Import and export": [
        Entry("mlcli.import_onnx"),
        Entry("mlcli.export_onnx"),
        Entry("mlcli.interop.writing.writes"),
        Entry(
            "mlcli.interop.writing.Writer", ("shapes", "result_shapes", "op", "op_with", "array", "weight", "scaled")
        ),
        Entry("mlcli.interop.model_format.ModelFormat"),
    ],
    "Custom layers": [
        Entry("mlcli.layers.Layer", excluded_members=("add_to_graph", "get_first_layer", "get_type_name")),
        Entry("mlcli.layers.Parameter", show_defaults=True),
        Entry("mlcli.layers.Context"),
        Entry("mlcli.layers.ShapeError"),
        Entry("mlcli.backends.Backend", STABLE_OPERATIONS, show_fields=False),
        Entry("mlcli.backends.window.Window", (), show_defaults=True),
        Entry("mlcli.gradcheck"),
        Entry("mlcli.inspection.gradcheck.GradientCheck"),
    ],
    "Custom data sources": [
        Entry(
            "mlcli.DataSource",
            (
                "load_splits",
                "load_evaluation_data",
                "load_prediction_inputs",
                "recognizes_path",
                "suggest_fields",
                "suggest_recipe",
                "describe_data",
            ),
            show_defaults=True,
        ),
        Entry(
            "mlcli.SupervisedSource",
            ("read_split", "read_prediction_inputs", "split_rows", "fit_encoder", "encode_inputs", "fit_input_scaler"),
            show_defaults=True,
        ),
        Entry("mlcli.TabularSource", ("read_data_frame",), show_defaults=True),
        Entry("mlcli.LanguageModelSource", ("read_documents", "split_corpus", "tokenize_document"), show_defaults=True),
    ],
    "Custom metrics and optimizers": [
        Entry("mlcli.Metric", show_defaults=True),
        Entry("mlcli.training.metrics.MetricBatch"),
        Entry("mlcli.Optimizer", show_defaults=True),
        Entry("mlcli.training.optimizers.ParameterGroup"),
        Entry("mlcli.training.optimizers.ParameterViews"),
    ],
    "Errors": [Entry("mlcli.InputError"), Entry("mlcli.TrainingError")],
}

FUNCTION_BY_COMMAND = {
    "init": "generate_config",
    "train": "train",
    "resume": "resume",
    "eval": "evaluate",
    "predict": "predict",
    "runs": "list_runs",
    "compare": "compare_runs",
    "sweep": "sweep",
    "report": "write_report",
    "pack": "pack_run",
    "poem": "write_poems",
    "sample": "sample",
    "summary": "summarize_config",
    "gradcheck": "gradcheck",
    "layers": "list_layers",
    "schema": "build_config_schema",
    "export": "export_onnx",
    "import": "import_onnx",
    "data list": "list_datasets",
    "data fetch": "fetch_dataset",
    "data add": "add_dataset",
    "bench matmul": "benchmark_matmul",
    "bench conv": "benchmark_convolution",
    "bench model": "benchmark_model",
}

INTRODUCTION = """\
# Python API reference

`python tools/build_api_reference.py` generates this page from the docstrings. [Python](python.md) is the guide, and the
[layer reference](layers.md) has the classes in `mlcli.layers`. `Shape` is a tuple of integers. `Array` is a NumPy
array, or inside a layer on a GPU a CuPy array.
"""


def render_page() -> str:
    """Render docs/api.md. The source is parsed, not imported, so the page does not depend on optional packages."""
    package = griffe.load(
        "mlcli", search_paths=[ROOT], docstring_parser="google", docstring_options={"warnings": False}
    )
    blocks = [INTRODUCTION.rstrip(), _render_contents(), _render_commands()]
    for title, entries in SECTIONS.items():
        blocks.append(f"## {title}")
        for entry in entries:
            definition = package[entry.path.removeprefix("mlcli.")]
            if definition.is_alias:
                definition = definition.final_target
            blocks.append(f"### {_get_heading(entry)}")
            if definition.is_class:
                blocks += _render_class(entry, definition)
            else:
                blocks += [_render_signature(entry.path, definition), *_render_docstring(definition)]
    return "\n\n".join(blocks) + "\n"


def _get_heading(entry: Entry) -> str:
    return entry.path.rpartition(".")[2]


def _render_contents() -> str:
    lines = ["| Section | Names |", "|---|---|"]
    for title, entries in SECTIONS.items():
        links = [f"[`{heading}`](#{heading.lower()})" for heading in map(_get_heading, entries)]
        lines.append(f"| {title} | {', '.join(links)} |")
    return "\n".join(lines)


def _render_commands() -> str:
    lines = ["| Command | Function |", "|---|---|"]
    lines += [f"| `mlcli {command}` | [`mlcli.{name}`](#{name}) |" for command, name in FUNCTION_BY_COMMAND.items()]
    return "\n".join(lines)


def _render_class(entry: Entry, definition: griffe.Class) -> list[str]:
    if entry.show_inherited:
        definition.members.update({name: alias.final_target for name, alias in definition.inherited_members.items()})
    constructor = definition.members.get("__init__")
    # A dataclass's generated constructor has no line number.
    if entry.show_constructor and constructor is not None and constructor.lineno:
        blocks = [_render_signature(f"class {entry.path}", constructor)]
    else:
        blocks = [f"```python\nclass {entry.path}\n```"]
    blocks += _render_docstring(definition, entry.show_defaults)

    sections = _parse_docstring(definition)
    has_documented_fields = any(section.kind.value in ("attributes", "parameters") for section in sections)
    fields = _find_fields(definition)
    if fields and not has_documented_fields and entry.show_fields:
        blocks.append(_render_list("Fields", [_format_attribute(field, entry.show_defaults) for field in fields]))

    for member in _select_members(entry, definition):
        name = f"{definition.name}.{member.name}"
        blocks.append(f"#### {name}")
        if member.is_function:
            blocks.append(_render_signature(name, member))
        else:
            blocks.append(f"```python\n{name}: {member.annotation}\n```")
        blocks += _render_docstring(member)
    return blocks


def _find_fields(definition: griffe.Class) -> list[griffe.Attribute]:
    """Return the public fields of a named tuple or a config class."""
    return [
        attribute
        for attribute in definition.members.values()
        if attribute.is_attribute
        and attribute.is_public
        and attribute.annotation is not None
        and str(attribute.annotation) != "ClassVar"  # griffe recognizes only ClassVar[...] as a class attribute
        and "instance-attribute" in attribute.labels
    ]


def _select_members(entry: Entry, definition: griffe.Class) -> list[griffe.Object]:
    if entry.members is not None:
        return [definition.members[name] for name in entry.members]
    return [
        member
        for name, member in definition.members.items()
        if member.docstring and not name.startswith("_") and name not in entry.excluded_members
    ]


def _render_signature(name: str, function: griffe.Function) -> str:
    parameters = _format_parameters(function)
    suffix = "" if function.name == "__init__" else f" -> {function.returns}"
    signature = f"{name}({', '.join(parameters)}){suffix}"
    if len(signature) > LINE_WIDTH:
        lines = "".join(f"    {parameter},\n" for parameter in parameters)
        signature = f"{name}(\n{lines}){suffix}"
    decorator = "@classmethod\n" if "classmethod" in function.labels else ""
    return f"```python\n{decorator}{signature}\n```"


def _format_parameters(function: griffe.Function) -> list[str]:
    parameters = []
    has_star = False
    for parameter in function.parameters:
        if parameter.name in ("self", "cls"):
            continue
        text = f"{parameter.name}: {parameter.annotation}"
        if parameter.kind is griffe.ParameterKind.var_positional:
            has_star = True
            text = f"*{text}"
        elif parameter.kind is griffe.ParameterKind.var_keyword:
            text = f"**{text}"
        elif parameter.default is not None:
            text = f"{text} = {parameter.default}"
        if parameter.kind is griffe.ParameterKind.keyword_only and not has_star:
            has_star = True
            parameters.append("*")
        parameters.append(text)
    return parameters


def _parse_docstring(definition: griffe.Object) -> list[griffe.DocstringSection]:
    if definition.docstring is None:
        return []
    return definition.docstring.parse("google", warnings=False, returns_multiple_items=False, returns_named_value=False)


def _render_docstring(definition: griffe.Object, show_defaults: bool = False) -> list[str]:
    blocks = []
    for section in _parse_docstring(definition):
        match section:
            case griffe.DocstringSectionText():
                blocks.append(section.value)
            case griffe.DocstringSectionParameters() if definition.is_function or "__init__" in definition.members:
                items = [f"`{item.name}`: {item.description}" for item in section.value]
                blocks.append(_render_list("Arguments", items))
            case griffe.DocstringSectionParameters() | griffe.DocstringSectionAttributes():
                items = [_format_documented_attribute(definition, item, show_defaults) for item in section.value]
                title = "Attributes" if isinstance(section, griffe.DocstringSectionAttributes) else "Arguments"
                blocks.append(_render_list(title, items))
            case griffe.DocstringSectionReturns():
                blocks.append(_wrap_text(f"**Returns:** {section.value[0].description}"))
            case griffe.DocstringSectionRaises():
                items = [f"`{item.annotation}`: {item.description}" for item in section.value]
                blocks.append(_render_list("Raises", items))
            case griffe.DocstringSectionAdmonition(title="Example"):
                blocks.append(f"**Example:**\n\n```python\n{section.value.description}\n```")
            case _:
                raise ValueError(
                    f"The docstring of {definition.path} has an unsupported section: {section.kind.value}."
                )
    return blocks


def _format_documented_attribute(owner: griffe.Object, item: griffe.DocstringNamedElement, show_default: bool) -> str:
    if item.name not in owner.members:
        raise ValueError(f"The docstring of {owner.path} describes '{item.name}', which is not one of its attributes.")
    return f"{_format_attribute(owner.members[item.name], show_default)}: {item.description}"


def _format_attribute(attribute: griffe.Attribute, show_default: bool) -> str:
    """Format as `name` (`type`, default `value`). Of `Annotated[type, ...]`, only the type is shown."""
    annotation = attribute.annotation
    if annotation is None:
        return f"`{attribute.name}`"
    details = f"`{_format_annotation(annotation)}`"
    default = _get_default(attribute)
    if show_default and default is not None:
        details += f", default `{default}`"
    return f"`{attribute.name}` ({details})"


def _get_default(attribute: griffe.Attribute) -> str | griffe.Expr | None:
    """Return the assigned value, or the `default` argument if that value is a pydantic `Field(...)`."""
    value = attribute.value
    if not isinstance(value, griffe.ExprCall) or str(value.function) != "Field":
        return value
    for argument in value.arguments:
        if isinstance(argument, griffe.ExprKeyword) and argument.name == "default":
            return argument.value
    return None


def _format_annotation(annotation: str | griffe.Expr) -> str:
    if isinstance(annotation, griffe.ExprBinOp):
        return f"{_format_annotation(annotation.left)} | {_format_annotation(annotation.right)}"
    if isinstance(annotation, griffe.ExprSubscript) and str(annotation.left) == "Annotated":
        return _format_annotation(annotation.slice.elements[0])
    return str(annotation)


def _render_list(title: str, items: Iterable[str]) -> str:
    bullets = [_wrap_text(f"- {item}", indent="  ") for item in items]
    return "\n".join([f"**{title}:**", "", *bullets])


def _wrap_text(text: str, indent: str = "") -> str:
    return textwrap.fill(text, LINE_WIDTH, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(), encoding="utf-8")
