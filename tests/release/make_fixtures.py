"""Write what a release stores, for later releases to open. Run it from a checkout of that release:

PYTHONPATH=. python PATH/TO/make_fixtures.py /tmp/v2

Some files hold the folder's absolute path, so give one that says nothing about your machine.
"""

import io
import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import redirect_stdout, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Thread

import numpy as np
import soundfile

from tests import making

# The seconds and text of each clip. Corrections to `spoken` change the times, large numbers and Arabizi.
# They also shorten the first text, which then fits its clip.
CLIPS = {
    "train": [
        (0.36, "الساعة 7:00"),
        (0.7, "الساعة 7:00"),
        (0.6, "101000"),
        (0.7, "sba7 3lik"),
        (0.4, "إلى باب"),
        (0.5, "سلم (موسيقى)"),
        (0.6, "باب [غير واضح]"),
        (0.4, "سلام"),
        (0.5, "لبس سلم"),
    ],
    "dev": [(0.7, "الساعة 7:00"), (0.4, "باب سلم")],
}
RECIPE = """\
model_name_or_path: base
train: [{name: tones, path: prepared, split: train}]
eval: [{name: tones, path: prepared, split: dev}]
batch_seconds: 1.5
max_steps: 8
learning_rate: 5e-3
mask_time_prob: 0.05
mask_time_length: 2
"""
SCORED = "--eval_strategy=steps --eval_steps=2 --average_checkpoints=2"
STREAMED = "--model=base --dataset_name=pushed --streaming --per_device_train_batch_size=2"
# Each run's flags, and the step at which it is interrupted.
RUNS = {
    "averaged": (f"--recipe=recipe.yaml {SCORED}", 5),
    "defaults": ("--model=base --dataset_name=prepared", 1),
    "streamed": (f"{STREAMED} --max_steps=12", 7),
    "classifier": ("--model=base --dataset_name=prepared --task=classification --batch_seconds=2", 4),
    "cached": (
        "--recipe=recipe.yaml --model=bert --add_adapter --num_adapter_layers=1 --adapter_kernel_size=7 "
        "--adapter_stride=1 --freeze_layers=1 --cache_frozen_layers --cache_dir=cache",
        4,
    ),
    "spoken": (
        "--model=base --dataset_name=prepared --normalization=spoken --per_device_train_batch_size=2 "
        f"{SCORED} --save_steps=2 --load_best_model_at_end --metric_for_best_model=loss",
        2,
    ),
    "spoken_streamed": (f"{STREAMED} --normalization=spoken", 6),
}
KEPT_FINISHED = ("averaged", "classifier", "cached")  # of the others, only the final weights are kept


def klaam(*words):
    from klaam_pipeline.cli import main

    with redirect_stdout(io.StringIO()) as printed, suppress(SystemExit):  # --help exits
        assert main(list(words)) == 0, words
    return printed.getvalue()


def prepare():
    for split, clips in CLIPS.items():
        rows = []
        for number, (seconds, text) in enumerate(clips):
            name = f"{split}-{number}"
            quiet_tone = making.tone(seconds, 400 + 200 * number) / 200  # which FLAC makes small
            making.recording(Path(f"tones/{name}.wav"), quiet_tone)
            rows.append({"id": name, "audio": f"{name}.wav", "text": text, "dialect": "AB"[number % 2]})
        making.write_rows(Path(f"tones/{split}.jsonl"), rows)
    klaam("prepare", "tones", "--output_dir=prepared")
    shutil.rmtree("tones")


def push():
    from tests.hub.server import TOKEN, Hub

    with Hub() as hub:
        Thread(target=hub.serve_forever, daemon=True).start()
        environment = os.environ | {"HF_ENDPOINT": hub.url, "HF_TOKEN": TOKEN, "HF_HUB_DISABLE_XET": "1"}
        command = [sys.executable, "-m", "klaam_pipeline", "push", "prepared", "me/tones"]
        subprocess.run(command, env=environment, check=True)
        hub.shutdown()
    for name, content in hub.repos["dataset", "me/tones"].files.items():
        if name.startswith("data/train"):
            making.write(Path("pushed", name), content)


def train():
    from klaam_pipeline.config.load import load_recipe
    from klaam_pipeline.training.run import run
    from tests.training.running import SendSigterm

    shape = {"head": False, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    quantizer = {"num_codevectors_per_group": 2, "codevector_dim": 2, "proj_codevector_dim": 2}
    making.tiny_model(Path("base"), conv_dim=[4, 4], **shape, **quantizer)
    making.tiny_model(Path("bert"), "w2v-bert", conv_depthwise_kernel_size=3, **shape)
    making.write(Path("recipe.yaml"), RECIPE)
    Path("final_weights").mkdir()
    commands = {}
    for name, (flags, step) in RUNS.items():
        command = commands[name] = ["train", *flags.split(), "--use_cpu", "--save_total_limit=1"]
        file = "recipe.yaml" if "--recipe=recipe.yaml" in command else None
        overrides = [flag for flag in command[1:] if flag != "--recipe=recipe.yaml"]
        run(load_recipe(file, [*overrides, f"--output_dir=interrupted/{name}"]), [SendSigterm(step)])
        shutil.rmtree(f"interrupted/{name}/.averaging", ignore_errors=True)  # copies of the checkpoint's
        if name.startswith("spoken"):  # a later release cannot reach the same weights
            continue
        finished = Path("finished", name)
        klaam(*command, f"--output_dir={finished}")
        for checkpoint in finished.glob("checkpoint-*"):
            shutil.rmtree(checkpoint)
        if name not in KEPT_FINISHED:
            (finished / "model.safetensors").rename(f"final_weights/{name}.safetensors")
            shutil.rmtree(finished)
    write_lists("commands.json", commands)


def decode():
    model = "--model=finished/averaged"
    klaam("lm", "prepared", "--output=lm.arpa", "--order=2")
    klaam("tune", "prepared", model, "--lm=lm.arpa")
    klaam("evaluate", "prepared", model, "--lm=lm.arpa", "--output_dir=evaluation")
    klaam("compare", "finished/averaged", "finished/cached", "--output_dir=comparison")

    speech, rate = soundfile.read(making.TALK, dtype=np.float32)
    making.recording(Path("archive/talk.ogg"), speech[: 3 * rate], rate, subtype="OPUS", compression_level=1)
    klaam("label", "archive", model, "--dtype=float32", "--output_dir=labelled")
    for name in ("averaged", "cached"):
        transcript = klaam("transcribe", "archive/talk.ogg", f"--model=finished/{name}", "--dtype=float32")
        making.write(Path(f"transcripts/{name}.txt"), transcript)
    klaam("classify", "prepared", "--model=finished/classifier", "--dtype=float32", "--output=classes.jsonl")


def record_flags():
    commands = re.findall(r"^    (\w+)", klaam("--help"), re.M)
    flags = {command: re.findall(r"^  (--\w+)", klaam(command, "--help"), re.M) for command in commands}
    write_lists("flags.json", flags)


def write_lists(name, lists):
    lines = [f'  "{key}": {json.dumps(words)}' for key, words in lists.items()]
    making.write(Path(name), "{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    sys.path.insert(0, str(Path.cwd()))
    os.environ["PYTHONPATH"] = str(Path.cwd())
    Path(sys.argv[1]).mkdir(parents=True)
    os.chdir(sys.argv[1])
    with TemporaryDirectory() as os.environ["HF_HOME"]:
        prepare()
        push()
        train()
        decode()
        record_flags()
    # Reports are large, and `report` writes them again.
    for file in [*Path().rglob("report.html"), *Path().rglob("*.lock")]:
        file.unlink()
