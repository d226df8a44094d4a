from klaam_pipeline.evaluation.weight_search import TuningClip, choose_weights
from klaam_pipeline.inference.lm_weights import LMWeights
from klaam_pipeline.scoring.protocols import ScoringRules


def clip(corpus="a", *, untuned, heavy):
    """A clip with one transcript for an lm_weight of 1 or more, and another below."""
    return TuningClip(
        corpus=corpus,
        seconds=3,
        reference="yes",
        decode=lambda weights: heavy if weights.lm_weight >= 1 else untuned,
    )


GAINS = clip(untuned="no", heavy="yes")
RIGHT = clip(untuned="yes", heavy="yes")
WRONG = clip(untuned="no", heavy="no")


def test_clear_gain_is_taken():
    assert choose_weights([GAINS] * 20 + [WRONG] * 20, ScoringRules()).lm_weight >= 1


def test_gain_within_noise_keeps_the_untuned_weights():
    assert choose_weights([GAINS] * 4 + [WRONG] * 20 + [RIGHT] * 20, ScoringRules()) == LMWeights()


def test_gain_on_the_searched_clips_alone_keeps_the_untuned_weights():
    assert choose_weights([GAINS, WRONG] * 30, ScoringRules()) == LMWeights()


def test_gain_that_harms_one_corpus_keeps_the_untuned_weights():
    harmed = clip("b", untuned="yes", heavy="no")
    assert choose_weights([GAINS] * 60 + [harmed] * 4, ScoringRules()) == LMWeights()


def test_few_clips_keep_the_untuned_weights():
    assert choose_weights([GAINS] * 6, ScoringRules()) == LMWeights()
