"""The command line: trains, predicts, evaluates or exports, and reports any error in one line."""

import io
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import Image

import cda
from cda_toolkit.messages import format_message

from .arguments import COMMAND_FLAGS, parse_overrides, select_modes
from .settings import get_baseline_settings, resolve_settings

if TYPE_CHECKING:
    from .run.pipeline import DataReader

OLD_GPU_HINT = (
    "This build of torch has no kernels for your GPU. For a V100, P100 or GTX 10xx: pip install "
    "--force-reinstall torch torchvision --index-url https://download.pytorch.org/whl/cu126"
)


def main(argv: Sequence[str] | None = None, reader: "DataReader | None" = None) -> None:
    """Run the command `argv`. `reader` replaces `pipeline.read_data`, as a cache does."""
    with exit_on_error(), warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(f"note: {message}", file=sys.stderr)
        run_command(parse_overrides(argv), reader)


def run_command(flags: Mapping[str, Any], reader: "DataReader | None" = None) -> None:
    """Run the command that the result of `parse_overrides` describes.

    Each mode imports its own modules, so that none pays for another's.
    """
    modes = select_modes(flags)
    cda.select_device(flags.get("device", "auto"))  # fail before any data is read
    if not modes:
        from .run import pipeline

        pipeline.run_pipeline(flags, reader or pipeline.read_data)
    if "walk_forward" in modes:
        run_walk_forward(flags)
    if "predict" in modes or "evaluate" in modes:
        apply_model(flags)
    if "export" in modes:
        export_run(flags["out"], Path(flags["export"]).expanduser())
    sys.stdout.flush()


def run_walk_forward(flags: Mapping[str, Any]) -> None:
    from cda_toolkit import cli

    settings = resolve_settings(
        **{name: flags[name] for name in flags if name not in COMMAND_FLAGS}
    )
    if settings.table:
        settings.check_takes_rows()
    cli.run_walk_forward(
        settings.to_table_settings(),
        get_baseline_settings(settings).to_table_settings() if settings.baseline else None,
        Path(settings.out or "runs").expanduser(),
        flags["walk_forward"],
        flags.get("label_delay", 0),
        flags.get("jobs"),
    )


def apply_model(flags: Mapping[str, Any]) -> None:
    """Predict, select or evaluate with the run in --out."""
    from cda_toolkit import cli, evaluate

    from .predict import DriftWarning, load_model

    def get_path(name: str) -> Any:
        return flags.get(name) and Path(flags[name]).expanduser()

    warnings.simplefilter("always", DriftWarning)
    options = flags.get("device", "auto"), flags.get("ignore", ()), flags.get("embeddings")
    model, against = load_model(flags["out"], *options), None
    if "against" in flags:
        against = evaluate.wrap_model(load_model(flags["against"], *options), flags["against"])
    if "evaluate" in flags:
        columns = {name: flags[name] for name in flags.keys() & {"label", "attribute", "bins"}}
        cli.run_evaluate(model, get_path("out"), get_path("evaluate"), against, **columns)
        return
    paths = [Path(path).expanduser() for path in flags["predict"]]
    output_path, probabilities = get_path("write"), flags.get("probabilities", False)
    if "select" in flags:
        cli.run_select(
            model, get_path("out"), paths[0], flags["select"], output_path, probabilities, against
        )
    elif output_path:
        cli.run_write(model, paths[0], output_path, probabilities)
    else:
        cli.print_json_lines(model.predict(*paths, probabilities=probabilities))


def export_run(run_directory: str | Path, output_path: Path) -> None:
    from cda_toolkit.export import build_row_program, check_output_path, export_model

    from .images.export import build_image_program
    from .predict import ImageModel, load_model

    check_output_path(output_path)
    model = load_model(run_directory, "cpu")
    build_program = build_image_program if isinstance(model, ImageModel) else build_row_program
    export_model(model, output_path, build_program)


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
        print(f"cda: {str(interrupt) or 'stopped'}", file=sys.stderr)
        sys.exit(130)
    except BrokenPipeError:  # the consumer, such as `head`, has closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (ArithmeticError, MemoryError, OSError, RuntimeError, ValueError) as error:
        if sys.flags.dev_mode:  # python -X dev shows the traceback
            raise
        message = " ".join(format_message(error).splitlines()) or type(error).__name__
        if "no kernel image" in message:
            message += f". {OLD_GPU_HINT}"
        print(f"cda: error: {message}", file=sys.stderr)
        sys.exit(1)


@contextmanager
def interrupt_on_sigterm() -> Iterator[None]:
    """Make SIGTERM raise KeyboardInterrupt, as Ctrl-C does, unless it already has a handler."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    with ExitStack() as restore:
        if is_main_thread and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            restore.callback(signal.signal, signal.SIGTERM, signal.SIG_DFL)
        yield


if __name__ == "__main__":
    main()
