import sys

import pytest

from benchmarks import beam_search
from klaam_pipeline.inference.beam_search import missing_decoder


@pytest.mark.skipif(missing_decoder() is not None, reason="needs the beam search decoder")
def test_the_benchmark_scores_each_contender(speller, tiny_recipe, monkeypatch, capsys):
    corpus = str(tiny_recipe.parent / "small")
    monkeypatch.setattr(sys, "argv", ["beam_search", str(speller), corpus, corpus, "--split=train"])
    beam_search.main()
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    wers = {row[1]: row[-2] for row in rows if row[0] == "ours"}
    assert wers == {"unpruned": "0.00%", "pruned": "0.00%"}
