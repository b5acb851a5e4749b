"""The command line: trains, predicts, evaluates or exports, and reports any error in one line."""

import io
import json
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from PIL import Image

import cda

from .arguments import COMMAND_FIELDS, Commands, parse_overrides
from .run import storage
from .run.settings import Settings, resolve_settings

if TYPE_CHECKING:
    from .comparators import Comparator
    from .evaluate import Report
    from .predict import Classifier
    from .run.pipeline import TaskReader

EVALUATIONS, WALK_FORWARD = "evaluations", "walk-forward"  # subdirectories of --out
OLD_GPU_HINT = (
    "This build of torch has no kernels for your GPU. For a V100, P100 or GTX 10xx: pip install "
    "--force-reinstall torch torchvision --index-url https://download.pytorch.org/whl/cu126"
)


def main(argv: Sequence[str] | None = None, task_reader: "TaskReader | None" = None) -> None:
    """Run the command `argv`. `task_reader` replaces `pipeline.read_task`, as a cache does."""
    with exit_on_error(), warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(f"note: {message}", file=sys.stderr)
        run_command(parse_overrides(argv), task_reader)


def run_command(flags: Mapping[str, Any], task_reader: "TaskReader | None" = None) -> None:
    """Run the command that the result of `parse_overrides` describes."""
    commands = Commands(**{name: flags[name] for name in flags if name in COMMAND_FIELDS})
    overrides = {name: flags[name] for name in flags if name not in COMMAND_FIELDS}
    command_names = [name for name in ("predict", "evaluate", "export") if getattr(commands, name)]
    # These describe the file to predict or evaluate, and not the run.
    reader_names = {"ignore", "embeddings"} if commands.predict or commands.evaluate else set()
    table_names = {"label", "attribute", "bins"} if commands.evaluate else set()
    reader_options = {name: overrides.pop(name) for name in overrides.keys() & reader_names}
    table_options = {name: overrides.pop(name) for name in overrides.keys() & table_names}
    settings = resolve_settings(**overrides)
    cda.select_device(settings.device)  # fail before any data is read

    if commands.walk_forward is not None:
        from .walk_forward import replay_file

        replay = replay_file(settings, commands.walk_forward, commands.label_delay, commands.jobs)
        print_and_save(replay, Path(settings.out or "runs").expanduser() / WALK_FORWARD)
    elif not command_names:
        from .run import pipeline  # here, because matplotlib is slow to import

        pipeline.run_pipeline(overrides, task_reader or pipeline.read_task)
    elif not settings.out:
        raise ValueError(f"--{command_names[0]} needs --out, the directory of a finished run")
    else:
        apply_model(settings, commands, reader_options, table_options)
    sys.stdout.flush()


def apply_model(
    settings: Settings,
    commands: Commands,
    reader_options: dict[str, Any],
    table_options: dict[str, Any],
) -> None:
    """Predict, evaluate or export with the run in `settings.out`."""
    # Imported here, because training on images does not need the table reader.
    from .comparators import wrap_run
    from .evaluate import evaluate_path
    from .export import export_run
    from .predict import Classifier, DriftWarning

    warnings.simplefilter("always", DriftWarning)
    directory = Path(str(settings.out)).expanduser()
    if commands.predict or commands.evaluate:
        classifier = Classifier(directory, settings.device, **reader_options)
    against = None
    if commands.against:
        other = Classifier(commands.against, settings.device, **reader_options)
        against = wrap_run(other, commands.against)
    if commands.predict:
        run_prediction(classifier, commands, directory, against)
    if commands.evaluate:
        path = Path(commands.evaluate).expanduser()
        evaluation = evaluate_path(classifier, path, **table_options, against=against)
        print_and_save(evaluation, directory / EVALUATIONS)
    if commands.export:
        export_run(directory, commands.export)


def print_and_save(report: "Report", directory: Path) -> None:
    print(report, flush=True)
    print(f"Saved in {report.save(directory)}, with a .png beside it")


def run_prediction(
    classifier: "Classifier", commands: Commands, directory: Path, against: "Comparator | None"
) -> None:
    paths = commands.predict or []
    if commands.select is not None:
        from .selection import select_from_path

        path = Path(paths[0]).expanduser()
        lines = select_from_path(
            classifier, path, commands.select, commands.write, commands.probabilities, against
        )
        print_json_lines(iter(lines))
        try:
            storage.save_selection(directory, classifier.selected_hashes)
        except OSError as error:  # a run may be read-only
            warnings.warn(f"--evaluate will not know these rows as selected: {error}", stacklevel=1)
    elif commands.write:
        classifier.write_predictions(paths[0], commands.write, commands.probabilities)
    else:
        print_json_lines(classifier.predict(*paths, probabilities=commands.probabilities))


def print_json_lines(records: Iterator[dict[str, Any]]) -> None:
    """Print one record a line. Serialising 512 in one call is three times as fast as one each."""
    while chunk := list(islice(records, 512)):
        text = json.dumps(chunk, ensure_ascii=False, check_circular=False, separators=("\n", ": "))
        print(text[1:-1].replace('\n"', ', "'))  # line breaks within strings are escaped


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Turn an expected exception into one line on stderr and an exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # the reader raises an error
    try:
        with interrupt_on_sigterm():
            yield
    except KeyboardInterrupt as interrupt:
        exit_with_message(str(interrupt) or "stopped", 130)
    except BrokenPipeError:  # the consumer, such as `head`, has closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (ArithmeticError, MemoryError, OSError, RuntimeError, ValueError) as error:
        if sys.flags.dev_mode:  # python -X dev shows the traceback
            raise
        message = " ".join(str(error).splitlines()) or type(error).__name__
        if "no kernel image" in message:
            message += f". {OLD_GPU_HINT}"
        exit_with_message(f"error: {message}", 1)


@contextmanager
def interrupt_on_sigterm() -> Iterator[None]:
    """Make SIGTERM raise KeyboardInterrupt, as Ctrl-C does, unless it already has a handler."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    with ExitStack() as restore:
        if is_main_thread and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            restore.callback(signal.signal, signal.SIGTERM, signal.SIG_DFL)
        yield


def exit_with_message(message: str, status: int) -> NoReturn:
    print(f"cda: {message}", file=sys.stderr)
    sys.exit(status)


if __name__ == "__main__":
    main()
