import numpy as np
import pytest

from klaam_pipeline import audio
from klaam_pipeline.config.load import load_recipe
from klaam_pipeline.data.joining import join_clips
from klaam_pipeline.data.load import load_data
from klaam_pipeline.data.plan import make_schedule, summarize
from klaam_pipeline.frames import wav2vec2_frames
from klaam_pipeline.sampling.schedule import NO_BLOCK


def joined(tiny_recipe, *flags, count_frames=wav2vec2_frames):
    recipe = load_recipe(tiny_recipe, ["--join_share=0.5", *flags])
    corpora, _ = load_data(recipe)
    return recipe, corpora, join_clips(corpora, recipe, count_frames)


@pytest.mark.parametrize("batch_seconds", [2.5, 4, 30])
def test_every_clip_is_in_one_example_with_its_own_audio_and_text(tiny_recipe, batch_seconds):
    _, (corpus, _), (examples, _) = joined(tiny_recipe, f"--batch_seconds={batch_seconds}")
    assert len(examples.seconds) < len(corpus.seconds)
    assert examples.seconds.max() <= min(batch_seconds, 20)
    assert sorted(examples.joins.rows) == list(range(len(corpus.seconds)))
    rows = np.arange(len(examples.seconds))
    read = examples.reader().read(rows, np.full_like(rows, NO_BLOCK), [np.random.default_rng(0)] * len(rows))
    for example, members in zip(read, np.split(examples.joins.rows, examples.joins.edges[1:-1]), strict=True):
        clips = [audio.from_flac(corpus.clips[int(row)]["audio"]["bytes"]) for row in members]
        assert np.array_equal(example.samples, np.concatenate(clips))
        assert example.target == " ".join(corpus.targets[row] for row in members)
        assert example.clips == len(members)


def test_the_joins_do_not_depend_on_the_seed(tiny_recipe):
    assert joined(tiny_recipe, "--seed=1")[2][0].targets == joined(tiny_recipe, "--seed=2")[2][0].targets


def test_a_clip_with_no_frame_for_the_space_is_not_joined(tiny_recipe):
    _, (corpus, _), (examples, _) = joined(tiny_recipe, count_frames=lambda samples: samples * 0 + 3)
    assert examples.targets == corpus.targets


def test_shares_and_the_plan_count_clips_and_not_joined_examples(tiny_recipe):
    recipe, corpora, examples = joined(tiny_recipe, "--max_steps=500")
    examples[1] = corpora[1]  # only one corpus is joined
    schedule = make_schedule(recipe, examples, 1, 4)
    plan = summarize(schedule, examples, 1, recipe, None)
    assert [corpus.clips for corpus in plan.corpora] == [41, 13]
    rows = np.concatenate([batch.rows for batch in schedule])
    is_first = rows < len(examples[0].seconds)
    first_clips = examples[0].clip_counts[rows[is_first]].sum()
    assert first_clips / (first_clips + (~is_first).sum()) == pytest.approx(0.7, abs=0.01)
    assert plan.corpora[0].clip_share == pytest.approx(0.7, abs=0.01)
