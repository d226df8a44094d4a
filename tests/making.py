"""Files for tests: audio, corpora and tiny models."""

import io
import json
import os
import string
import subprocess
import sys
import tarfile
from pathlib import Path

import av
import numpy as np
import soundfile

ROOT = Path(__file__).parents[1]
TALK = ROOT / "klaam_pipeline/demo/corpora/programmes/wav/synthetic_01.opus"  # speech, to a detector
LETTERS = "ابسلم"
NO_DROPOUT = ["layerdrop", "attention_dropout", "activation_dropout", "hidden_dropout", "final_dropout"]


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def write_rows(path, rows):
    return write(path, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))


def read_rows(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def tone(seconds, hertz=440, rate=16_000):
    return (0.5 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


def pitch(samples):
    """Return the strongest frequency, to the nearest 100 Hz, or 0 for silence."""
    if np.abs(samples).max() < 0.01:
        return 0
    return round(np.abs(np.fft.rfft(samples)).argmax() * 16_000 / len(samples), -2)


def recording(path, samples=None, rate=16_000, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, tone(10) if samples is None else samples, rate, **options)
    return path


def encode(path, samples, rate, codec, **options):
    """Write with FFmpeg, for what libsndfile cannot."""
    with av.open(str(path), "w", options=options) as container:
        track = container.add_stream(codec, rate=rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples[None], format="fltp", layout="mono")
        frame.rate, frame.pts = rate, 0
        container.mux([*track.encode(frame), *track.encode(None)])
    return path


def sentence(rng, words):
    return " ".join("".join(rng.choice(list(LETTERS), rng.integers(2, 4))) for _ in range(words))


def spoken(text, rng):
    """Every letter is a tone of its own, and so is the space."""
    tones = (tone(rng.uniform(0.1, 0.14), 400 + 900 * (LETTERS + " ").index(letter)) for letter in text)
    return np.concatenate([piece for letter in tones for piece in (letter, np.zeros(900, np.float32))])


def spelling_corpus(folder, clips, seed):
    """One long recording for each split."""
    rng = np.random.default_rng(seed)
    for split, count in clips.items():
        pieces, rows = [], []
        for number in range(count):
            text = sentence(rng, rng.integers(1, 4))
            start = sum(map(len, pieces)) / 16_000
            pieces.append(spoken(text, rng))
            end = sum(map(len, pieces)) / 16_000
            id = f"{folder.name}-{split}-{number}"
            rows.append({"id": id, "audio": f"{split}.wav", "start": start, "end": end, "text": text})
        recording(folder / f"{split}.wav", np.concatenate(pieces))
        write_rows(folder / f"{split}.jsonl", rows)
    return folder


ENCODERS = {
    "wav2vec2": ("Wav2Vec2", {}),
    "xls-r": ("Wav2Vec2", {"feat_extract_norm": "layer", "do_stable_layer_norm": True, "conv_bias": True}),
    "mms": ("Wav2Vec2", {"feat_extract_norm": "layer", "do_stable_layer_norm": True, "adapter_attn_dim": 4}),
    "strided": ("Wav2Vec2", {"add_adapter": True, "num_adapter_layers": 1}),
    "hubert": ("Hubert", {}),
    "wavlm": ("WavLM", {}),
    "w2v-bert": ("Wav2Vec2Bert", {"apply_spec_augment": False}),
    "w2v-bert-strided": ("Wav2Vec2Bert", {"add_adapter": True}),
    "w2v-bert-rotary": ("Wav2Vec2Bert", {"position_embeddings_type": "rotary", "apply_spec_augment": False}),
}


def tiny_model(folder, encoder="wav2vec2", *, head=True, tokens=None, tokenizer=None, **overrides):
    """A random model with the real frame rate, and base-960h's kind of vocabulary."""
    import transformers

    transformers.set_seed(0)
    family, settings = ENCODERS[encoder]
    tokens = tokens or ["<pad>", "<s>", "</s>", "<unk>", "|", *string.ascii_uppercase, "'"]
    shape = {
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 64,
        "initializer_range": 0.1,  # with the usual 0.02, so narrow a model learns only blanks
        "mask_time_prob": 0.0,
        **dict.fromkeys(NO_DROPOUT, 0.0),
    }
    feature_encoder = {
        "conv_dim": [32, 32],
        "conv_kernel": [80, 9],
        "conv_stride": [40, 8],
        "num_conv_pos_embeddings": 8,
        "num_conv_pos_embedding_groups": 2,
    }
    filterbank = family == "Wav2Vec2Bert"
    shape |= {"conformer_conv_dropout": 0.0} if filterbank else feature_encoder
    config = getattr(transformers, f"{family}Config")(vocab_size=len(tokens), **shape | settings | overrides)
    headless = "ForPreTraining" if family == "Wav2Vec2" else "Model"
    getattr(transformers, family + ("ForCTC" if head else headless))(config).save_pretrained(folder)
    extractor = (
        transformers.SeamlessM4TFeatureExtractor if filterbank else transformers.Wav2Vec2FeatureExtractor
    )
    extractor().save_pretrained(folder)
    if head:
        vocabulary = write(
            folder / "vocab.json", json.dumps({token: row for row, token in enumerate(tokens)})
        )
        transformers.Wav2Vec2CTCTokenizer(str(vocabulary), **tokenizer or {}).save_pretrained(folder)
    return folder


def tiny_omniasr(folder, space="▁", letters=LETTERS):
    """A random omniASR CTC model. As in the real one, the blank is <s>, and every token is a character."""
    import tokenizers
    import transformers

    transformers.set_seed(0)
    tokens = ["<s>", "<pad>", "</s>", "<unk>", space, "|", "a", "中", *letters]
    vocabulary = {token: row for row, token in enumerate(tokens)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>"))
    backend.normalizer = tokenizers.normalizers.Replace(" ", space)
    backend.decoder = tokenizers.decoders.Sequence(
        [tokenizers.decoders.Replace(space, " "), tokenizers.decoders.Fuse()]
    )
    special = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    tokenizer = transformers.ParakeetTokenizer(tokenizer_object=backend, **special)
    transformers.OmniASRCTCProcessor(transformers.OmniASRFeatureExtractor(), tokenizer).save_pretrained(
        folder
    )
    encoder = {
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 64,
        "initializer_range": 0.1,
        "conv_dim": [32, 32],
        "conv_kernel": [80, 9],
        "conv_stride": [40, 8],
        "num_conv_pos_embeddings": 8,
        "num_conv_pos_embedding_groups": 2,
        **dict.fromkeys(NO_DROPOUT[:-1], 0.0),
    }
    config = transformers.OmniASRCTCConfig(
        vocab_size=len(tokens), audio_config=encoder, initializer_range=0.1
    )
    transformers.OmniASRForCTC(config).save_pretrained(folder)
    return folder


def tiny_whisper(folder, *, seconds=30, timestamps=False, **overrides):
    """A random Whisper whose tokens are bytes. With `timestamps` it has all that `generate` needs."""
    import tokenizers
    import transformers

    transformers.set_seed(0)
    shape = {"d_model": 32, "init_std": 0.1, "decoder_layers": 1, "encoder_layers": 2}
    for side in ("encoder", "decoder"):
        shape |= {f"{side}_attention_heads": 2, f"{side}_ffn_dim": 64}
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    names = ["endoftext", "startoftranscript", "en", "ar", "transcribe", "notimestamps", "startofprev"]
    if timestamps:
        names = [*names[:4], "translate", "transcribe", "startofprev", "nospeech", "notimestamps"]
    special = [f"<|{name}|>" for name in names]
    vocabulary = {token: number for number, token in enumerate([*alphabet, *special])}
    tokenizer = transformers.WhisperTokenizer(vocab=vocabulary, merges=[])
    tokenizer.add_tokens(special, special_tokens=True)
    if timestamps:
        tokenizer.add_tokens([f"<|{frame / 50:.2f}|>" for frame in range(50 * seconds + 1)])
    tokenizer.save_pretrained(folder)
    shape |= dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 256)
    shape |= {"vocab_size": len(tokenizer), "decoder_start_token_id": 257, "begin_suppress_tokens": [256]}
    shape |= {"max_source_positions": 50 * seconds, **overrides}
    model = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**shape))
    if timestamps:
        model.generation_config = transformers.GenerationConfig(
            **{key: value for key, value in shape.items() if key.endswith(("_token_id", "_tokens"))},
            suppress_tokens=[vocabulary[":"], vocabulary["#"]],
            max_length=model.config.max_target_positions,
            is_multilingual=True,
            lang_to_id={token: vocabulary[token] for token in ("<|en|>", "<|ar|>")},
            task_to_id={task: vocabulary[f"<|{task}|>"] for task in ("transcribe", "translate")},
            prev_sot_token_id=vocabulary["<|startofprev|>"],
            no_timestamps_token_id=vocabulary["<|notimestamps|>"],
        )
    model.save_pretrained(folder)
    transformers.WhisperFeatureExtractor(chunk_length=seconds).save_pretrained(folder)
    return folder


def attention_mask(batch):
    import torch

    return (torch.arange(batch["features"].shape[1]) < torch.tensor(batch["lengths"])[:, None]).long()


def exact_speller(folder):
    """A wav2vec2 that is not trained but set: its feature encoder is a filter for each tone of `spoken`."""
    import torch
    import transformers

    feature_encoder = {"conv_dim": [25, 7], "conv_kernel": [400, 1], "conv_stride": [320, 1]}
    tiny_model(folder, "xls-r", tokens=[*LETTERS, "|", "<pad>", "<unk>"], pad_token_id=6, **feature_encoder)
    model = transformers.AutoModelForCTC.from_pretrained(folder).requires_grad_(False)
    for name, parameter in model.named_parameters():
        parameter.fill_(name.endswith(("norm.weight", "original1")))
    filters, sums = (layer.conv for layer in model.base_model.feature_extractor.conv_layers)
    for channel in range(24):  # six tones in four phases
        turns = (400 + 900 * (channel // 4)) * torch.arange(400) / 16_000 + channel / 4
        filters.weight[channel, 0] = torch.hann_window(400) * torch.sin(2 * np.pi * turns)
        sums.weight[channel // 4, channel] = 1
    filters.bias[24], sums.weight[6, 24] = 40, 1  # what is left in silence, and becomes the blank
    model.base_model.feature_projection.projection.weight[:7] = torch.eye(7)
    model.lm_head.weight[:7, :7] = 1.5 * torch.eye(7)
    model.save_pretrained(folder)
    return folder


def run_process(*command, cwd=ROOT, **environment):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": path} | environment
    return subprocess.run(
        list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True, timeout=600
    )


def noise(seconds, seed):
    """Audio that no other seed's resembles."""
    return np.random.default_rng(seed).normal(0, 0.1, round(seconds * 16_000)).astype(np.float32)


def demo_speech(start, seconds):
    samples, _ = soundfile.read(TALK, dtype="float32")
    return samples[round(start * 16_000) : round((start + seconds) * 16_000)]


def small_corpus(folder, seed=0, **texts_by_split):
    """A table for each split, and a second of noise of its own for each text."""
    texts_by_split = texts_by_split or {"train": ["باب", "سلم", "بل", "لا"], "dev": ["مال", "سال"]}
    for split, texts in texts_by_split.items():
        for number in range(len(texts)):
            recording(folder / f"{split}{number}.wav", noise(1, [seed, number, *split.encode()]))
        rows = [{"audio": f"{split}{number}.wav", "text": text} for number, text in enumerate(texts)]
        write_rows(folder / f"{split}.jsonl", rows)
    return folder


def write_tar(file, members):
    file.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(file, "w:gz" if file.suffix == ".gz" else "w") as tar:
        for name, content in members.items():
            header = tarfile.TarInfo(name)
            header.size = len(content)
            tar.addfile(header, io.BytesIO(content))
    return file
