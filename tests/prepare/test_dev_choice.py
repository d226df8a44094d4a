import numpy as np
import pyarrow as pa
import pytest

from klaam_pipeline.prepare.dev_choice import Candidates, Method, choose_dev


def make_rows(count, speaker, recording, seconds=5.0):
    """`speaker` and `recording` are functions of a clip's number."""
    return [
        {
            "id": f"clip{number}",
            "speaker": str(speaker(number)),
            "recording": str(recording(number)),
            "start": number * seconds,
            "seconds": seconds,
        }
        for number in range(count)
    ]


def divide(rows):
    clips = Candidates(
        table=pa.Table.from_pylist(rows),
        must_train=np.array([row.get("must_train", False) for row in rows]),
        strata=np.array([row.get("stratum", 0) for row in rows]),
        can_score=lambda number: rows[number].get("can_score", True),
    )
    choice = choose_dev(clips)
    if choice is None:
        return None, [], rows
    chosen = set(choice.rows.tolist())
    train = [row for number, row in enumerate(rows) if number not in chosen]
    return choice.method, [rows[number] for number in choice.rows], train


def values(rows, column):
    return {row[column] for row in rows}


@pytest.mark.parametrize(
    ("speaker", "recording", "method", "apart"),
    [
        (lambda n: n % 40, lambda n: n, Method.SPEAKER, ["speaker", "recording"]),
        (lambda n: n // 5, lambda n: n // 10, Method.SPEAKER, ["speaker", "recording"]),
        (lambda n: n // 34, lambda n: n, Method.SPEAKER, ["speaker"]),
        (lambda n: "", lambda n: n // 10, Method.RECORDING, ["recording"]),
        (lambda n: max(n, 195), lambda n: n // 10, Method.RECORDING, ["recording"]),
        (lambda n: n // 100, lambda n: n // 10, Method.RECORDING, ["recording"]),
        (lambda n: n // 10 if n % 2 else "host", lambda n: n // 10, Method.RECORDING, ["recording"]),
        (lambda n: n % 20, lambda n: "talk", Method.SPEAKER, ["speaker"]),
        (lambda n: "", lambda n: max(n, 198), Method.TIME, []),
        (lambda n: "reader", lambda n: n // 100, Method.TIME, []),
    ],
    ids=[
        "many speakers",
        "two speakers in each recording",
        "six speakers",
        "no speakers",
        "a dominant speaker",
        "two speakers",
        "a host in every recording",
        "one recording of many speakers",
        "a dominant recording",
        "two recordings",
    ],
)
def test_about_a_tenth_is_held_out_by_the_strictest_method(speaker, recording, method, apart):
    found, dev, train = divide(make_rows(200, speaker, recording))
    assert found == method
    assert 10 <= len(dev) <= 40
    for column in apart:
        assert values(dev, column).isdisjoint(values(train, column))


def test_a_span_is_the_end_of_a_recording_and_keeps_two_transcripts_of_a_moment_together():
    rows = make_rows(105, lambda n: "", lambda n: "talk")
    rows += [row | {"id": f"{row['id']}-again", "start": row["start"] + 0.1} for row in rows]
    _, dev, train = divide(rows)
    assert len(dev) == 20
    assert min(values(dev, "start")) - max(values(train, "start")) > 4


@pytest.mark.parametrize("speakers", [1, 8, 500])
def test_at_most_an_hour_is_held_out(speakers):
    _, dev, _ = divide(make_rows(6000, lambda n: n % speakers, lambda n: n % speakers, seconds=10.0))
    assert 3000 <= 10 * len(dev) <= 3600


@pytest.mark.parametrize("seed", range(40))
def test_any_corpus_is_divided_alike_in_any_order_and_keeps_every_stratum(seed):
    rng = np.random.default_rng(seed)
    speakers, recordings, strata = rng.integers(1, [30, 60, 5])
    rows = make_rows(rng.integers(1, 200), lambda n: rng.zipf(1.3) % speakers, lambda n: n * 7 // recordings)
    for row in rows:
        row["seconds"] = rng.uniform(1, 9)
        row["stratum"] = int(rng.zipf(2) % strata)
        row["must_train"] = seed % 3 == 0 and rng.random() < 0.2
        row["can_score"] = rng.random() < 0.9
    _, dev, train = divide(rows)
    _, shuffled_dev, _ = divide([rows[number] for number in rng.permutation(len(rows))])
    assert values(dev, "id") == values(shuffled_dev, "id")
    assert values(train, "stratum") == values(rows, "stratum")
    assert sum(row["seconds"] for row in dev) <= 0.22 * sum(row["seconds"] for row in rows)
    assert all(row["can_score"] and not row["must_train"] for row in dev)
    assert dev or len(rows) < 30


def test_one_clip_is_not_held_out():
    assert divide(make_rows(1, str, str))[0] is None
