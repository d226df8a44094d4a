"""Results, for people to read."""

from collections.abc import Iterator, Sequence

from klaam_pipeline import terminal
from klaam_pipeline.scoring.error_rates import Results

RATE_NAMES = {"wer": "WER", "cer": "CER", "av_wer": "AV-WER", "mr_wer": "MR-WER"}
_MAX_GROUPS = 20  # rows of one table; the JSON has all


def describe(results: Results) -> str:
    parts = [f"{results['utterances']:,} utterances, normalisation: {results['normalization']}"]
    header = ["", "rate", "95% interval", "errors", "of", "ins", "del", "sub", "correct"]
    parts.append(terminal.table(header, _overall_rows(results)))
    if greedy := results.get("greedy"):
        rates = ", ".join(f"{RATE_NAMES[key]} {percent(rate)}" for key, rate in greedy.items())
        parts.append(f"Without the language model: {rates}")
    for grouping in ("corpus", "speaker", "length"):
        if len(groups := results[f"by_{grouping}"]) > 1:
            parts.append(_group_table(grouping, groups))
    if comparison := results.get("comparison", {}):
        rows = [
            (
                name,
                percent(own["other"]),
                f"{100 * own['difference']:+.2f}",
                span(own["interval"]),
                f"{own['p_value']:.4f}",
            )
            for key, name in RATE_NAMES.items()
            if (own := comparison.get(key))
        ]
        parts.append(terminal.table([comparison["file"], "rate", "difference", "95% interval", "p"], rows))
    lines = [*notes(results), *(f"{comparison['file']}: {note}" for note in notes(comparison))]
    return terminal.printable("\n\n".join(filter(None, [*parts, "\n".join(lines)])))


def notes(results: Results) -> Iterator[str]:
    """What was not scored as the rest was."""
    incomplete = "not scored" if results.get("normalization") == "mgb3" else "left out of AV-WER and MR-WER"
    kinds = {
        "missing_in_hypothesis": "Ids with no hypothesis, taken as empty",
        "missing_in_reference": "Ids with no reference, not scored",
        "not_in_every_reference": f"Ids that some annotator lacks, {incomplete}",
        "rejected_rows": "Rows of the corpus that became no clip, not scored",
        "read_as_buckwalter": "Files read as Buckwalter",
    }
    for key, kind in kinds.items():
        if ids := results.get(key):
            yield f"{kind}: {len(ids):,} ({', '.join(ids[:2])}{', ...' * (len(ids) > 2)})"
    if outside := results.get("words_outside_segments"):
        yield f"Words outside every segment, given to the nearest: {outside:,}"


def percent(rate: float | None) -> str:
    return "-" if rate is None else f"{rate:.2%}"


def span(interval: Sequence[float] | None) -> str:
    return " to ".join(f"{100 * end:.2f}" for end in interval) if interval else "-"


def _overall_rows(results: Results) -> Iterator[list[str]]:
    def row(name: str, rate: float | None, interval: list[float] | None, counts: Results | None) -> list[str]:
        keys = ("errors", "reference", "insertions", "deletions", "substitutions", "hits")
        return [name, percent(rate), span(interval), *(f"{counts[key]:,}" if counts else "" for key in keys)]

    counted = {"wer": "words", "cer": "characters", "mr_wer": "mr_words"}
    for key, name in RATE_NAMES.items():
        if key in results:
            yield row(name, results[key], results.get(f"{key}_interval"), results.get(counted.get(key, "")))
    for number, own in enumerate(results.get("by_reference", ()), start=1):
        yield row(own.get("file", f"reference {number}").rpartition("/")[2], own["wer"], None, own["words"])


def _group_table(grouping: str, groups: dict[str, Results]) -> str:
    largest = sorted(groups, key=lambda name: -groups[name]["words"]["reference"])[:_MAX_GROUPS]
    rows = [
        (
            name,
            f"{own['utterances']:,}",
            f"{own['words']['reference']:,}",
            percent(own["wer"]),
            span(own.get("wer_interval")),
            percent(own["cer"]),
        )
        for name, own in groups.items()
        if name in largest
    ]
    table = terminal.table([grouping, "utterances", "words", "WER", "95% interval", "CER"], rows)
    return table + f"\nand {len(groups) - len(rows):,} more in the JSON" * (len(groups) > len(rows))
