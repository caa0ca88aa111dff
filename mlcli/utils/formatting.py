"""Human-readable formatting of numbers and config values, shared by the terminal and the HTML report."""

MISSING_VALUE = "-"

_SI_PREFIXES = ("", "k", "M", "G", "T")


def format_count(count: int, noun: str) -> str:
    """Format a count with its noun, as in "1 step" or "1,200 steps"."""
    suffix = "" if count == 1 else "s"
    return f"{count:,} {noun}{suffix}"


def format_quantity(value: float, unit: str = "") -> str:
    """Format a value with three significant digits and an SI prefix, as in "1.23 MB"."""
    prefix_index = 0
    while value >= 999.5 and prefix_index < len(_SI_PREFIXES) - 1:
        value /= 1000
        prefix_index += 1
    return f"{value:.3g} {_SI_PREFIXES[prefix_index]}{unit}".strip()


def format_percentage(fraction: float | None) -> str:
    return MISSING_VALUE if fraction is None else f"{fraction:.2%}"


def format_duration(seconds: float) -> str:
    if seconds >= 3600:
        return f"{int(seconds // 3600)} h {int(seconds % 3600 // 60):02} min"
    if seconds >= 60:
        return f"{int(seconds // 60)} min {int(seconds % 60):02} s"
    if seconds >= 0.9995:  # three significant digits would round this up to 1e+03 ms
        return f"{seconds:.1f} s"
    return f"{seconds * 1e3:.3g} ms"


def format_step_and_time_cells(step_count: int, seconds: float) -> tuple[str, str]:
    """Format the "steps" and "time" cells of a run. Both are MISSING_VALUE before the first step."""
    if not step_count:
        return MISSING_VALUE, MISSING_VALUE
    return f"{step_count:,}", format_duration(seconds)


def format_config_value(value: object) -> str:
    import json  # `mlcli --help` imports this module

    if value is None:
        return MISSING_VALUE
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False)
