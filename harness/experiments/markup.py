"""Rendering a table as Markdown or LaTeX."""

import re

from .. import data

LATEX_PREAMBLE = r"% Needs \usepackage{adjustbox,booktabs}"
LATEX_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"±": r"$\pm$"}
)

Rows = list[list[str]]  # the cells of a table; the first row is the header


def render_markdown(title: str, rows: Rows, heading_level: int = 2) -> str:
    header, *body = ([re.sub(r"([\\|*_<`])", r"\\\1", cell) for cell in row] for row in rows)
    separator = ["---"] * len(header)
    lines = [f"| {' | '.join(row)} |\n" for row in (header, separator, *body)]
    return f"{'#' * heading_level} {title}\n\n{''.join(lines)}"


def escape_latex(text: str) -> str:
    return text.translate(LATEX_ESCAPES).replace("--", "-{}-")


def render_latex_row(row: list[str]) -> str:
    return " & ".join(map(escape_latex, row)) + r" \\"


def render_wide_latex_row(row: list[str]) -> str:
    """Return two lines: the means, and below them the deviations and seed counts in small type."""
    name, *cells = row
    parts = [re.findall(r"^(.*?)(?: ([±(].*))?$", cell)[0] for cell in cells]
    means, details = zip(*parts, strict=True)
    second_line = "".join(rf" & {{\scriptsize {escape_latex(detail)}}}" for detail in details)
    return render_latex_row([name, *means]) + "\n" + second_line + r" \\[2pt]"


def render_latex(caption: str, rows: Rows) -> str:
    header, *body = rows
    value_count = len(header) - 1
    is_wide = value_count >= len(data.SPLITS)  # one line would not fit a page at a readable size
    lines = [
        r"\begin{table*}\centering",
        rf"\caption{{{escape_latex(caption)}}}\smallskip\setlength{{\tabcolsep}}{{3pt}}",
        r"\begin{adjustbox}{max width=\textwidth, max totalheight=0.85\textheight}",
        rf"\begin{{tabular}}{{l{'c' * value_count}}}",
        r"\toprule",
        render_latex_row(header),
        r"\midrule",
        *map(render_wide_latex_row if is_wide else render_latex_row, body),
        r"\bottomrule",
        r"\end{tabular}\end{adjustbox}",
        r"\end{table*}",
    ]
    return "\n".join(lines) + "\n"
