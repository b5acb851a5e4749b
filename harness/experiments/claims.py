"""Testing the paper's claims on one data set's results."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from statistics import fmean, stdev

from .. import data
from . import plan
from .markup import render_markdown
from .plan import ABLATIONS, COMPARISON_METHODS, MAIN_SPLIT, PAPER, PAPER_BASELINE, TITLES
from .results import NOT_RUN, ResultsBySeed, ResultSet, compute_mean_accuracy, list_accuracies

SIGNIFICANCE_LEVEL = 0.05
LEGEND = (
    "CDA has our defaults, unless the claim says otherwise. Each figure is a mean difference in "
    "percentage points, positive where it supports the claim, over runs paired by split and seed. "
    "A difference is *noise* unless a one-sided t-test finds it significant at 5%; with one or two "
    "pairs, the test uses the standard deviation over CDA's seeds on P2S1, in either precision. "
    "The tests are not corrected for multiple comparisons, and the splits share a seed, so they "
    "are lenient. † is judged without a test."
)

# The paired differences in accuracy of each comparison, by its label. Positive supports the claim.
Comparisons = Mapping[str, Sequence[float]]


def format_page(result_sets: Sequence[ResultSet]) -> str | None:
    """Return the table of verdicts, or None if no data set has the runs for any claim."""
    columns = {s.name: evaluate_claims(s) for s in result_sets if s.dataset in plan.PAPER_DATASETS}
    names = [name for name, verdicts in columns.items() if set(verdicts.values()) != {NOT_RUN}]
    if not names:
        return None
    rows = [[claim, *(columns[name][claim] for name in names)] for claim in columns[names[0]]]
    table = render_markdown("The paper's claims", [["claim", *names], *rows], heading_level=1)
    return f"{table}\n{LEGEND}\n"


def evaluate_claims(result_set: ResultSet) -> dict[str, str]:
    """Return the verdict on each claim: yes, no, noise or `NOT_RUN`, with the deciding figures."""
    precisions = (result_set.get_results(MAIN_SPLIT, "cda", bf16=bf16) for bf16 in (True, False))
    seed_accuracies = [value for results in precisions for value in list_accuracies(results)]
    verdict = partial(format_verdict, seed_accuracies=seed_accuracies)
    compare = partial(compare_methods, result_set)
    queue_sizes = compare_setting_values(result_set, "queue_size", expects_peak=True)
    probe_counts = compare_setting_values(result_set, "probes", expects_peak=False)
    paper_settings = compare(PAPER, [PAPER_BASELINE])
    below_baseline = compare("source-only", COMPARISON_METHODS)
    return {
        "CDA beats every comparison method": verdict(compare("cda", COMPARISON_METHODS)),
        "and on every split †": compare_on_each_split(result_set),
        "CDA beats source-only, both with the paper's settings": verdict(paper_settings),
        "aligning the features helps": verdict(compare("cda", ["no-reversal"])),
        "some comparison methods are below source-only": verdict(below_baseline, needs_all=False),
        "every ablation hurts": verdict(compare("cda", ABLATIONS)),
        "V1 hurts most": verdict(compare("v1", ABLATIONS[1:], sign=-1)),
        "P4 is the hardest †": compare_positions(result_set),
        "accuracy rises, then falls, with queue size": verdict(queue_sizes),
        "more probes help": verdict(probe_counts),
        "the two classifiers diverge, then converge (--paper) †": compare_distances(result_set),
    }


def compute_paired_differences(pairs: Iterable[tuple[ResultsBySeed, ResultsBySeed]]) -> list[float]:
    """Return the first accuracy minus the second, for each seed that both sides of a pair have.

    Two runs that serve several splits count once.
    """
    differences = {}
    for first, second in pairs:
        for seed in first.keys() & second.keys():
            a, b = first[seed], second[seed]
            differences[id(a), id(b)] = a["accuracy"] - b["accuracy"]
    return list(differences.values())


def compare_methods(
    result_set: ResultSet, method_name: str, other_names: Iterable[str], sign: int = 1
) -> Comparisons:
    """Return `sign` times the differences of `method_name` from each other, over all splits."""
    comparisons = {}
    for other_name in other_names:
        label = re.split("[:,]", TITLES[other_name])[0]  # without its description, such as "V1"
        pairs = (
            (result_set.get_results(split, method_name), result_set.get_results(split, other_name))
            for split in data.SPLITS
        )
        comparisons[label] = [sign * value for value in compute_paired_differences(pairs)]
    return comparisons


def compare_setting_values(result_set: ResultSet, setting: str, expects_peak: bool) -> Comparisons:
    """Compare CDA at the highest value of `setting` with the lowest.

    If `expects_peak`, compare the best interior value with both of those instead.
    """
    results = result_set.get_results_by_value("cda", setting)
    if len(results) < 3:
        return {}
    lowest, *interior, highest = results
    best = highest
    if expects_peak:
        best = max(interior, key=lambda value: compute_mean_accuracy(results[value]))
    return {
        f"{best} over {end}": compute_paired_differences([(results[best], results[end])])
        for end in (lowest, highest)
        if end != best
    }


def get_significant_sign(differences: Sequence[float], seed_accuracies: Sequence[float]) -> int:
    """Return the sign of the mean of `differences` if it is significant, and otherwise 0.

    With fewer than three differences, their variance is taken as twice that of `seed_accuracies`.
    """
    sample, scale = (differences, 1) if len(differences) > 2 else (seed_accuracies, math.sqrt(2))
    if len(sample) < 2:
        return 0
    from scipy import stats  # slow to import

    standard_error = scale * stdev(sample) / math.sqrt(len(differences))
    t = fmean(differences) / max(standard_error, 1e-9)
    if stats.t.sf(abs(t), len(sample) - 1) >= SIGNIFICANCE_LEVEL:
        return 0
    return 1 if t > 0 else -1


def format_verdict(
    comparisons: Comparisons, seed_accuracies: Sequence[float], needs_all: bool = True
) -> str:
    """Return whether all `comparisons` are positive, or at least one if not `needs_all`."""
    if not comparisons or not all(comparisons.values()):
        return NOT_RUN
    figures_by_sign: dict[int, list[str]] = {1: [], 0: [], -1: []}
    for label, differences in comparisons.items():
        sign = get_significant_sign(differences, seed_accuracies)
        figures_by_sign[sign].append(f"{label} {fmean(differences):+.1f}")
    supporting, opposing = figures_by_sign[1], figures_by_sign[-1]
    if len(supporting) >= (len(comparisons) if needs_all else 1):
        return f"yes: {', '.join(supporting)}"
    if len(opposing) >= (1 if needs_all else len(comparisons)):
        return f"no: {', '.join(opposing)}"
    return f"noise, but for {', '.join(supporting)}" if supporting else "noise"


def compare_on_each_split(result_set: ResultSet) -> str:
    """Return whether CDA's mean accuracy is above every comparison method's on each split."""
    is_best = []
    for split in data.SPLITS:
        results = [result_set.get_results(split, name) for name in ("cda", *COMPARISON_METHODS)]
        if all(results):
            cda_mean, *other_means = map(compute_mean_accuracy, results)
            is_best.append(cda_mean > max(other_means))
    if all(is_best) and len(is_best) < len(data.SPLITS):
        return NOT_RUN
    return f"{'yes' if all(is_best) else 'no'}: it leads on {sum(is_best)} of {len(is_best)}"


def compare_positions(result_set: ResultSet) -> str:
    """Return whether CDA's mean over the splits of P4 is below those of P1, P2 and P3."""
    accuracies = defaultdict(list)  # by position
    for split in data.SPLITS:
        if not (results := result_set.get_results(split, "cda")):
            return NOT_RUN
        accuracies[split[:2]].append(compute_mean_accuracy(results))
    means = {position: fmean(values) for position, values in accuracies.items()}
    hardest = min(means, key=means.__getitem__)
    margin = min(means["P1"], means["P2"], means["P3"]) - means["P4"]
    return f"yes: {margin:+.1f}" if hardest == "P4" else f"no: {hardest} {margin:+.1f}"


def compare_distances(result_set: ResultSet) -> str:
    """Return whether the peak of |F_1 - F_2| is over 1.25 times both its first and last value."""
    study = result_set.studies.get(("history", PAPER))
    if not study:
        return NOT_RUN
    distances = [point["distance"] for point in study["log"]]
    return "yes" if max(distances) > 1.25 * max(distances[0], distances[-1]) else "no"
