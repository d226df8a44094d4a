"""Checkpoints converted from fairseq, whose blank is <s> although their configuration names <pad>."""

import logging

import numpy as np
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase, SequenceFeatureExtractor

from klaam_pipeline.audio import SAMPLE_RATE
from klaam_pipeline.modeling.families import blank_id

logger = logging.getLogger(__name__)

_FAIRSEQ_IDS = {"<s>": 0, "<pad>": 1}


@torch.no_grad()
def move_blank_to_pad(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, extractor: SequenceFeatureExtractor
) -> None:
    """Exchange the head's weights for <s> and <pad>, if the model takes silence for <s>.

    Call it while the model still has transformers' own forward pass.
    """
    start_id, pad_id = _FAIRSEQ_IDS.values()
    if not _FAIRSEQ_IDS.items() <= tokenizer.get_vocab().items() or blank_id(model.config) != pad_id:
        return
    silence = extractor(np.zeros(SAMPLE_RATE, np.float32), sampling_rate=SAMPLE_RATE, return_tensors="pt")
    with torch.random.fork_rng(devices=[]):  # LayerDrop draws even when it is off
        logits = model(**silence.to(model.device)).logits[0].mean(dim=0)
    if logits[start_id] > logits[pad_id]:
        logger.info("The checkpoint's CTC blank is <s>, as fairseq trains it")
        for weights in model.lm_head.parameters():
            weights[[start_id, pad_id]] = weights[[pad_id, start_id]]
