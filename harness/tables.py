"""Tables of accuracy, in Markdown and LaTeX: `python -m harness.tables DIR ... --out DIR`."""

from collections.abc import Sequence
from pathlib import Path

from . import cli, data
from .arguments import Parser
from .experiments import results, suite_results
from .experiments.report.pages import write_report
from .experiments.result_set import ResultSet, build_result_sets


def create_parser(description: str | None) -> Parser:
    """Return a parser of the arguments that this command shares with `harness.figures`."""
    parser = Parser(description=description)
    parser.add_argument(
        "directories", nargs="+", type=Path, help="searched for results, at any depth"
    )
    parser.add_argument("--out", type=Path, default=Path("runs/report"), metavar="DIR")
    return parser


def load_result_sets(directories: Sequence[Path]) -> list[ResultSet]:
    """Return the result sets in `directories`, which must hold something to report."""
    result_sets = build_result_sets(results.load_results(*directories), data.DATASETS)
    if not result_sets and not suite_results.load_records(directories):
        names = ", ".join(map(str, directories))
        raise FileNotFoundError(f"there are no scored results in {names}")
    return result_sets


def main(argv: Sequence[str] | None = None) -> None:
    with cli.exit_on_error():
        parser = create_parser(__doc__)
        parser.add_argument(
            "--collect", type=Path, metavar="DIR", help="also add the results to DIR/DATASET.jsonl"
        )
        options = parser.parse_args(argv)
        write_report(load_result_sets(options.directories), options.directories, options.out)
        if options.collect:
            results.collect_records(options.directories, options.collect)


if __name__ == "__main__":
    main()
