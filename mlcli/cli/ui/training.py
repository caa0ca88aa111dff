"""Training callbacks that show progress: a live display in a terminal, and log lines in a file or a pipe."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

from rich.console import Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from mlcli.cli.ui.charts import render_sparkline
from mlcli.cli.ui.console import stderr_console
from mlcli.cli.ui.formatting import escape_text, format_time_left
from mlcli.cli.ui.progress import LOG_INTERVAL_SECONDS, start_stage, status_area, supports_live_display
from mlcli.cli.ui.tables import create_table
from mlcli.data.metadata import ClassLabels
from mlcli.data.splits import Splits
from mlcli.generation.sampling import sample
from mlcli.model import Model
from mlcli.report.curves import StreamingCurve
from mlcli.training.callbacks import Callback
from mlcli.training.metrics import LOSS, VALIDATION_PREFIX, MetricAccumulator, format_score, format_scores
from mlcli.training.state import Progress, WorkerStats
from mlcli.utils.formatting import format_count, format_duration
from mlcli.workflows.train import RunContext

LOADING_STAGE = "Loading the data and the model"

_FIRST_REFRESH_SECONDS = 1.0
_THROUGHPUT_WINDOW = 20  # refreshes over which throughput is measured
_SMOOTHING_DECAY = 0.95  # an exponential moving average over about 20 steps
_MAX_PANEL_WIDTH = 110
_PANEL_LABEL_WIDTH = 6
_TEXT_SAMPLE_LENGTH = 72
_MAX_LISTED_CLASSES = 30
_MIN_SINGLE_WORKER_SPEEDUP = 1.1
_MIN_SLOWDOWN_STREAK = 3  # consecutive worker measurements before the warning


def set_up_training_display(context: RunContext) -> list[Callback]:
    """Print what is about to be trained, and return the callbacks that show its progress."""
    parameter_count = sum(gradient.size for gradient in context.model.network.store.gradients.values())
    title = Text.assemble((escape_text(context.run), "bold"), f"  {format_count(parameter_count, 'parameter')}")
    stderr_console.print(title, f"on {context.model.ops.name} with {_format_thread_counts(context)}")
    stderr_console.print(_format_split_sizes(context.splits), style="dim")
    if classes := context.splits.metadata.classes:
        stderr_console.print(_format_class_names(classes), style="dim")

    callbacks: list[Callback] = [LiveDisplay() if supports_live_display() else LogDisplay()]
    if context.config.is_language_modeling:
        callbacks.append(TextSampleDisplay(context.model))
    if context.worker_threads:
        callbacks.append(WorkerStatsDisplay())
    return callbacks


def _format_thread_counts(context: RunContext) -> str:
    if not context.worker_threads:
        return format_count(context.model.ops.threads, "thread")
    return ", ".join(f"{name} ({format_count(count, 'thread')})" for name, count in context.worker_threads.items())


def _format_split_sizes(splits: Splits) -> str:
    sizes = [f"{len(splits.train):,} training"]
    if splits.validation:
        sizes.append(f"{len(splits.validation):,} validation")
    if splits.test and splits.test is not splits.validation:
        sizes.append(f"{len(splits.test):,} test")
    if len(sizes) == 1:
        return f"{sizes[0]} samples; none is held out"
    return f"{', '.join(sizes[:-1])} and {sizes[-1]} samples"


def _format_class_names(classes: ClassLabels) -> str:
    names = [escape_text(label) for label in classes[:_MAX_LISTED_CLASSES]]
    if len(classes) > len(names):
        names.append("…")
    return f"{len(classes):,} classes: {', '.join(names)}"


class _ThroughputSnapshot(NamedTuple):
    seconds: float
    step: int
    sample_count: int


class LogDisplay(Callback):
    """Print a status line at intervals, and the scores after each epoch."""

    refresh_interval_seconds = LOG_INTERVAL_SECONDS

    def __init__(self) -> None:
        self._epoch_start_seconds = 0.0
        self._last_refresh_seconds = 0.0
        self._has_printed = False
        self._initial_step = 0  # above 0 in a resumed run
        self._snapshots: collections.deque[_ThroughputSnapshot] = collections.deque(maxlen=_THROUGHPUT_WINDOW)
        self._recent_metrics = MetricAccumulator()

    def on_train_begin(self, progress: Progress) -> None:
        self._epoch_start_seconds = progress.seconds
        self._last_refresh_seconds = progress.seconds
        self._initial_step = progress.step
        # Training restarts from a checkpoint after a worker fails, which invalidates the recent measurements.
        self._snapshots.clear()
        self._recent_metrics = MetricAccumulator()
        start_stage("Running the first steps")

    def on_step_end(self, progress: Progress) -> None:
        self._recent_metrics.decay(_SMOOTHING_DECAY)
        self._recent_metrics.add(progress.batch_statistics, 1)

        step_count = progress.step - self._initial_step
        if step_count == 1:  # the first step may compile kernels, so throughput is measured from its end
            self._take_snapshot(progress)
            return
        if step_count == 2:
            start_stage("")  # this display replaces the task bar
        if self._is_refresh_due(progress):
            self._take_snapshot(progress)
            self._has_printed = True
            self._refresh(progress)

    def on_epoch_end(self, progress: Progress) -> None:
        training_scores = {}
        validation_cells = []
        for name, value in progress.history[-1].items():
            if name.startswith(VALIDATION_PREFIX):
                validation_cells.append(format_score(name, value))
            else:
                training_scores[name] = value

        epoch_width = len(str(progress.epochs))
        cells = [
            Text(f"epoch {progress.epoch:>{epoch_width}}/{progress.epochs}", "bold"),
            format_scores(training_scores),
        ]
        if validation_cells:
            cells.append(Text(f"validation {'  '.join(validation_cells)}", "cyan"))
        cells.append(Text(format_duration(progress.seconds - self._epoch_start_seconds), "dim"))
        stderr_console.print(*cells, sep="  ")
        self._epoch_start_seconds = progress.seconds
        self._has_printed = True

    def on_train_end(self, progress: Progress) -> None:
        start_stage("Finishing")

    def _is_refresh_due(self, progress: Progress) -> bool:
        interval_seconds = self.refresh_interval_seconds
        if not self._has_printed:
            interval_seconds = min(interval_seconds, _FIRST_REFRESH_SECONDS)
        return progress.seconds - self._last_refresh_seconds >= interval_seconds

    def _take_snapshot(self, progress: Progress) -> None:
        self._snapshots.append(_ThroughputSnapshot(progress.seconds, progress.step, progress.sample_count))
        self._last_refresh_seconds = progress.seconds

    def _refresh(self, progress: Progress) -> None:
        epoch = f"epoch {progress.epoch}/{progress.epochs}"
        step = f"step {_get_step_in_epoch(progress)}/{progress.steps_per_epoch}"
        stderr_console.print(f"{epoch}  {step}  {self._render_status(progress).plain}")
        if progress.worker_stats:
            stderr_console.print(_create_worker_table(progress.worker_stats))

    def _render_status(self, progress: Progress) -> Text:
        """Render the smoothed scores, the throughput and the remaining time."""
        status = Text(format_scores(self._recent_metrics.compute_scores()))
        window_start = self._snapshots[0]
        step_count = progress.step - window_start.step
        elapsed_seconds = progress.seconds - window_start.seconds
        if step_count > 0 and elapsed_seconds > 0:
            samples_per_second = (progress.sample_count - window_start.sample_count) / elapsed_seconds
            remaining_seconds = (progress.total_steps - progress.step) * elapsed_seconds / step_count
            status.append(f"  {samples_per_second:,.0f} samples/s  {format_time_left(remaining_seconds)}", "dim")
        return status


class LiveDisplay(LogDisplay):
    """Redraw a panel with progress bars and a loss sparkline in place of the status lines.

    It is drawn between steps, because a drawing thread would take a core from the kernels.
    """

    refresh_interval_seconds = 0.15

    def __init__(self) -> None:
        super().__init__()
        self._loss_curve = StreamingCurve()

    def on_step_end(self, progress: Progress) -> None:
        self._loss_curve.append(progress.step, progress.batch_statistics[LOSS])
        super().on_step_end(progress)

    def on_train_end(self, progress: Progress) -> None:
        super().on_train_end(progress)
        status_area.set_panel(None)

    def _refresh(self, progress: Progress) -> None:
        status = Text(" " * _PANEL_LABEL_WIDTH) + self._render_status(progress)
        renderables: list[RenderableType] = ["", self._render_bars(progress), status]
        if progress.worker_stats:
            renderables += ["", _create_worker_table(progress.worker_stats)]
        status_area.set_panel(Group(*renderables))

    def _render_bars(self, progress: Progress) -> Table:
        digit_count = len(str(max(progress.epochs, progress.steps_per_epoch)))
        counter_width = max(8, 2 * digit_count + 2)  # fits " 938/938"
        panel_width = min(stderr_console.width, _MAX_PANEL_WIDTH)
        bar_width = max(4, panel_width - _PANEL_LABEL_WIDTH - counter_width - 1)

        step_in_epoch = _get_step_in_epoch(progress)
        epoch_bar = ProgressBar(progress.total_steps, progress.step, bar_width, complete_style="cyan")
        step_bar = ProgressBar(progress.steps_per_epoch, step_in_epoch, bar_width, complete_style="blue")
        sparkline = render_sparkline(self._loss_curve.points, bar_width, stderr_console.options.ascii_only)
        _, latest_loss = self._loss_curve.points[-1]

        grid = Table.grid(
            Column(width=_PANEL_LABEL_WIDTH, style="bold"),
            Column(width=bar_width),
            Column(width=counter_width, justify="right"),
        )
        grid.add_row("epoch", epoch_bar, f"{progress.epoch}/{progress.epochs}")
        grid.add_row("step", step_bar, f"{step_in_epoch}/{progress.steps_per_epoch}")
        grid.add_row("loss", Text(sparkline, "magenta"), f"{latest_loss:.3g}")
        return grid


def _get_step_in_epoch(progress: Progress) -> int:
    return progress.step - (progress.epoch - 1) * progress.steps_per_epoch


class TextSampleDisplay(Callback):
    """Print text generated by a language model after each epoch."""

    def __init__(self, model: Model) -> None:
        self._model = model
        # A NumPy copy avoids compiling kernels for the input shapes of sampling.
        self._numpy_model = Model(model.config, device="numpy")
        self._numpy_model.compile_from_config(model.trainer.config)
        self._numpy_model.build_from_graph(model.graph)
        self._numpy_model.tokenizer = model.tokenizer

    def on_epoch_end(self, progress: Progress) -> None:
        self._numpy_model.load_state_dict(self._model.state_dict())
        text = sample(self._numpy_model, "", _TEXT_SAMPLE_LENGTH, seed=progress.epoch)
        stderr_console.print(f"  {' '.join(text.split())}", style="italic")


class WorkerStatsDisplay(Callback):
    """Print the workers' timings when training ends, and warn once if a single worker would be faster."""

    def __init__(self) -> None:
        self._latest_stats: Sequence[WorkerStats] = ()
        self._slowdown_streak = 0
        self._has_warned = False

    def on_step_end(self, progress: Progress) -> None:
        if progress.worker_stats == self._latest_stats:
            return
        self._latest_stats = progress.worker_stats
        if format_slowdown_warning(self._latest_stats):
            self._slowdown_streak += 1
        else:
            self._slowdown_streak = 0
        if self._slowdown_streak == _MIN_SLOWDOWN_STREAK:
            self._warn_once()

    def on_train_end(self, progress: Progress) -> None:
        if progress.worker_stats:
            stderr_console.print(_create_worker_table(progress.worker_stats))
            self._warn_once()

    def _warn_once(self) -> None:
        warning = format_slowdown_warning(self._latest_stats)
        if warning and not self._has_warned:
            stderr_console.print(warning, style="yellow")
            self._has_warned = True


def format_slowdown_warning(worker_stats: Sequence[WorkerStats]) -> str | None:
    """Return a warning if one worker alone would run a step clearly faster than all together, otherwise None."""
    single_worker_timings = [
        (stats.single_worker_step_time, stats.name) for stats in worker_stats if stats.single_worker_step_time
    ]
    if len(worker_stats) < 2 or not single_worker_timings:
        return None
    single_worker_seconds, fastest_name = min(single_worker_timings)
    distributed_seconds = max(stats.compute_time + stats.wait_time for stats in worker_stats)
    if distributed_seconds <= _MIN_SINGLE_WORKER_SPEEDUP * single_worker_seconds:
        return None
    return (
        f"A single worker would be faster: a step takes {format_duration(single_worker_seconds)} on {fastest_name} "
        f"alone and {format_duration(distributed_seconds)} on all workers. Train without workers, or increase "
        "train.batch_size or --average-every."
    )


def _create_worker_table(worker_stats: Sequence[WorkerStats]) -> Table:
    table = create_table("worker", "share", "computing/step", "waiting/step")
    for stats in worker_stats:
        table.add_row(
            stats.name,
            f"{stats.share:.0%}",
            format_duration(stats.compute_time),
            format_duration(stats.wait_time),
        )
    return table
