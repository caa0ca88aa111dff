"""`mlcli bench`: benchmarks of matrix multiplication, convolution and a training step."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, TypedDict

from typer import Option, Typer

from mlcli.cli.options import (
    ConfigArgument,
    DeviceOption,
    JsonOption,
    OverridesArgument,
    ThreadsOption,
    create_choice_option,
)
from mlcli.utils.formatting import format_duration

if TYPE_CHECKING:
    from mlcli.bench.convolution import ConvolutionProblem, ConvolutionResult
    from mlcli.bench.matmul import MatmulProblem, MatmulResult
    from mlcli.bench.model import LayerTiming, ModelProfile

app = Typer(
    name="bench", help="Run benchmarks on this machine.", epilog="Example: mlcli bench matmul", no_args_is_help=True
)

MatmulSizeOption = Annotated[tuple[int, int, int], Option(metavar="M K N", description="Multiply M×K by K×N.")]

_ERROR_FOOTNOTE = "error: the maximum difference from a float64 reference, relative to the maximum value"


class MatmulMethodEntry(TypedDict):
    method: str
    dtype: str
    threads: int
    seconds: float
    gflops: float
    error: float
    extrapolated: bool


class MatmulDocument(TypedDict):
    m: int
    k: int
    n: int
    batch: int
    dtype: str
    transpose_a: bool
    transpose_b: bool
    methods: list[MatmulMethodEntry]


@app.command("matmul", epilog="Example: mlcli bench matmul --size 256 784 128 --transpose-b")
def run_matmul_command(
    size: MatmulSizeOption = (1024, 512, 1024),
    batch: Annotated[int, Option(metavar="N", ge=1, description="The number of matrix pairs.")] = 1,
    dtype: Annotated[
        str,
        create_choice_option(
            "float32", "float64", "int32", "int64", description="The data type, for the methods that support it."
        ),
    ] = "float32",
    transpose_a: Annotated[bool, Option("--transpose-a", description="Store the left matrix transposed.")] = False,
    transpose_b: Annotated[bool, Option("--transpose-b", description="Store the right matrix transposed.")] = False,
    device: DeviceOption = "cpu",
    threads: ThreadsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Time a matmul, from a triple loop up to mlcli's kernel."""
    from mlcli.bench.matmul import MatmulProblem, benchmark_matmul
    from mlcli.cli.ui.console import print_json
    from mlcli.cli.ui.progress import show_progress

    problem = MatmulProblem(*size, batch, dtype, transpose_a, transpose_b)
    with show_progress("Benchmarking"):
        results = benchmark_matmul(problem, device, threads)
    if as_json:
        print_json(_build_matmul_document(problem, results))
    else:
        _print_matmul_results(problem, results)


def _build_matmul_document(problem: MatmulProblem, results: Sequence[MatmulResult]) -> MatmulDocument:
    return {
        "m": problem.m,
        "k": problem.k,
        "n": problem.n,
        "batch": problem.batch_size,
        "dtype": problem.dtype,
        "transpose_a": problem.transpose_a,
        "transpose_b": problem.transpose_b,
        "methods": [
            {
                "method": result.method,
                "dtype": result.dtype,
                "threads": result.threads,
                "seconds": result.seconds,
                "gflops": result.gflops,
                "error": result.error,
                "extrapolated": result.extrapolated,
            }
            for result in results
        ],
    }


def _print_matmul_results(problem: MatmulProblem, results: Sequence[MatmulResult]) -> None:
    from mlcli.cli.ui.console import stdout_console
    from mlcli.cli.ui.tables import create_table

    title = f"{problem.m}×{problem.k} times {problem.k}×{problem.n}"
    if problem.batch_size > 1:
        title += f", batch of {problem.batch_size}"
    if problem.transpose_a:
        title += ", left transposed"
    if problem.transpose_b:
        title += ", right transposed"
    stdout_console.print(title, "", sep="\n", style="bold")

    table = create_table("method", "dtype", "threads", "time", "GFLOP/s", "speedup", "error", text_column_count=2)
    baseline_seconds = results[0].seconds
    for result in results:
        time = format_duration(result.seconds)
        table.add_row(
            result.method,
            result.dtype,
            str(result.threads),
            f"~{time}" if result.extrapolated else time,
            _format_gflops(result.gflops),
            f"{baseline_seconds / result.seconds:,.1f}×",
            f"{result.error:.0e}",
        )
    stdout_console.print(table, "", sep="\n")
    stdout_console.print(_ERROR_FOOTNOTE, style="dim")
    if any(result.extrapolated for result in results):
        stdout_console.print("~ extrapolated from a submatrix, because the full size would take too long", style="dim")


def _format_gflops(gflops: float) -> str:
    if gflops >= 100:
        return f"{gflops:.0f}"
    if gflops >= 10:
        return f"{gflops:.1f}"
    return f"{gflops:.2f}"


class ConvolutionMethodEntry(TypedDict):
    method: str
    forward: float  # seconds
    backward: float  # seconds
    forward_gflops: float
    backward_gflops: float
    error: float


class ConvolutionDocument(TypedDict):
    batch: int
    channels: int
    filters: int
    size: int
    kernel: int
    stride: int
    groups: int
    methods: list[ConvolutionMethodEntry]


@app.command("conv", epilog="Example: mlcli bench conv --channels 64 --filters 64 --size 14")
def run_conv_command(
    batch: Annotated[int, Option(metavar="N", ge=1, description="The batch size.")] = 64,
    channels: Annotated[int, Option(metavar="C", ge=1, description="The number of input channels.")] = 32,
    filters: Annotated[int, Option(metavar="F", ge=1, description="The number of output channels.")] = 32,
    size: Annotated[int, Option(metavar="H", ge=1, description="The height and width of the input.")] = 28,
    kernel: Annotated[int, Option(metavar="K", ge=1, description="The height and width of the kernel.")] = 3,
    stride: Annotated[int, Option(metavar="S", ge=1, description="The stride.")] = 1,
    groups: Annotated[int, Option(metavar="G", ge=1, description="The number of channel groups.")] = 1,
    device: DeviceOption = "cpu",
    threads: ThreadsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Time each convolution algorithm, forward and backward."""
    from mlcli.bench.convolution import ConvolutionProblem, benchmark_convolution
    from mlcli.cli.ui.console import print_json
    from mlcli.cli.ui.progress import show_progress

    problem = ConvolutionProblem(batch, channels, filters, size, kernel, stride, groups)
    with show_progress("Benchmarking"):
        results = benchmark_convolution(problem, device, threads)
    if as_json:
        print_json(_build_convolution_document(problem, results))
    else:
        _print_convolution_results(problem, results)


def _build_convolution_document(
    problem: ConvolutionProblem, results: Sequence[ConvolutionResult]
) -> ConvolutionDocument:
    return {
        "batch": problem.batch_size,
        "channels": problem.channels,
        "filters": problem.filters,
        "size": problem.image_size,
        "kernel": problem.kernel_size,
        "stride": problem.stride,
        "groups": problem.groups,
        "methods": [
            {
                "method": result.method,
                "forward": result.forward_seconds,
                "backward": result.backward_seconds,
                "forward_gflops": result.forward_gflops,
                "backward_gflops": result.backward_gflops,
                "error": result.error,
            }
            for result in results
        ],
    }


def _print_convolution_results(problem: ConvolutionProblem, results: Sequence[ConvolutionResult]) -> None:
    from mlcli.cli.ui.console import stdout_console
    from mlcli.cli.ui.tables import create_table

    title = (
        f"{problem.batch_size} images of {problem.channels}×{problem.image_size}×{problem.image_size}, "
        f"{problem.filters} filters of {problem.kernel_size}×{problem.kernel_size}, stride {problem.stride}"
    )
    if problem.groups > 1:
        title += f", {problem.groups} groups"
    stdout_console.print(title, "", sep="\n", style="bold")

    table = create_table("method", "forward", "GFLOP/s", "backward", "GFLOP/s", "error")
    for result in results:
        table.add_row(
            result.method,
            format_duration(result.forward_seconds),
            f"{result.forward_gflops:.0f}",
            format_duration(result.backward_seconds),
            f"{result.backward_gflops:.0f}",
            f"{result.error:.0e}",
        )
    stdout_console.print(table, "", sep="\n")
    stdout_console.print("GFLOP/s: based on the FLOP count of direct convolution", style="dim")
    stdout_console.print(_ERROR_FOOTNOTE, style="dim")


class LayerTimingEntry(TypedDict):
    name: str
    operation: str
    forward: float  # seconds
    backward: float  # seconds
    gflops: float | None
    share: float  # fraction of the total time


class ModelDocument(TypedDict):
    batch_size: int
    step: float  # seconds
    predict: float  # seconds
    gflops: float
    parts: list[LayerTimingEntry]


@app.command("model", epilog="Example: mlcli bench model lenet train.batch_size=256")
def run_model_command(
    config: ConfigArgument,
    overrides: OverridesArgument = None,
    device: DeviceOption = "cpu",
    threads: ThreadsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Time each layer of a training step, on random data."""
    from mlcli import benchmark_model
    from mlcli.cli.ui.console import print_json
    from mlcli.cli.ui.progress import show_progress

    with show_progress("Benchmarking"):
        model_profile = benchmark_model(config, overrides or (), device=device, threads=threads)
    if as_json:
        print_json(_build_model_document(model_profile))
    else:
        _print_model_profile(model_profile)


def _build_model_document(model_profile: ModelProfile) -> ModelDocument:
    return {
        "batch_size": model_profile.batch_size,
        "step": model_profile.step_seconds,
        "predict": model_profile.predict_seconds,
        "gflops": model_profile.gflops,
        "parts": [_build_layer_timing_entry(timing) for timing in model_profile.layer_timings],
    }


def _build_layer_timing_entry(timing: LayerTiming) -> LayerTimingEntry:
    return {
        "name": timing.name,
        "operation": timing.operation,
        "forward": timing.forward_seconds,
        "backward": timing.backward_seconds,
        "gflops": timing.gflops,
        "share": timing.time_fraction,
    }


def _print_model_profile(model_profile: ModelProfile) -> None:
    from mlcli.cli.ui.console import stdout_console
    from mlcli.cli.ui.tables import create_table

    table = create_table("layer", "operation", "forward ms", "backward ms", "GFLOP/s", "% time", text_column_count=2)
    for timing in model_profile.layer_timings:
        table.add_row(
            timing.name,
            timing.operation,
            f"{timing.forward_seconds * 1e3:.3f}" if timing.forward_seconds else "",
            f"{timing.backward_seconds * 1e3:.3f}" if timing.backward_seconds else "",
            f"{timing.gflops:.0f}" if timing.gflops else "",
            f"{timing.time_fraction:.1%}",
        )
    stdout_console.print(table, "", sep="\n")

    batch_size = model_profile.batch_size
    for label, seconds in (("Training step", model_profile.step_seconds), ("Inference", model_profile.predict_seconds)):
        stdout_console.print(
            f"{label}, batch of {batch_size}: {format_duration(seconds)}, {batch_size / seconds:,.0f} samples/s",
            style="bold",
        )
    stdout_console.print(
        f"{model_profile.gflops:.0f} GFLOP/s overall, based on the FLOP count of the direct algorithms", style="dim"
    )
