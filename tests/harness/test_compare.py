"""`python -m harness.compare`."""

from pathlib import Path

from scipy import stats
from support import TABLE_FLAGS

from harness import compare
from harness.experiments import local


def test_paired_difference_matches_scipy():
    low, high = stats.ttest_rel([50, 61, 73], [49, 58, 71]).confidence_interval()
    assert compare.format_difference([1, 3, 2]) == ["+2.0", f"{low:+.1f} to {high:+.1f}"]
    assert compare.format_difference([3]) == ["+3.0", "needs two seeds"]
    assert compare.format_difference([]) == ["-", "-"]


def test_table_has_only_requested_cells(table_file, run_command, monkeypatch, capsys):
    def run_jobs(jobs, _):
        for job in jobs:
            yield job, run_command("", *job.arguments, "--out", job.directory).status or None

    monkeypatch.setattr(local, "run_jobs", run_jobs)
    flags = f"{TABLE_FLAGS} --sources ..2024-02-10 --backtest --steps 4 --device cpu"
    compare.main(f"{flags} --methods mcc cda --seeds 0 1 --own-loss 0.5".split())
    capsys.readouterr()
    compare.main(f"{flags} --methods mcc --seeds 0 1 --own-loss 0.5".split())

    output = capsys.readouterr().out
    assert (
        "0 of 4 runs remain" in output and Path("runs/report/comparison.md").read_text() in output
    )
    _, _, baseline, method = (line.split(" | ") for line in output.splitlines() if line[:1] == "|")
    assert (baseline[1], method[1]) == ("source-only", "mcc") and method[2].endswith("(2)")
    expected = float(method[2].split()[0]) - float(baseline[2].split()[0])
    assert abs(float(method[3]) - expected) < 0.11 and " to " in method[4]
