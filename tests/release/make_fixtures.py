"""Write what a release stores, for later releases to open. Run it from a checkout of that release:

PYTHONPATH=. python PATH/TO/make_fixtures.py FOLDER
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from threading import Thread

from tests import making
from tests.hub.server import TOKEN, Hub

COMMANDS = "demo prepare plan train evaluate score transcribe align lm tune push report".split()  # noqa: SIM905
RECIPE = """\
model_name_or_path: base
train: [{name: tones, path: prepared, split: train}]
eval: [{name: tones, path: prepared, split: dev}]
batch_seconds: 4
max_steps: 400
save_steps: 396
learning_rate: 5e-3
adam_beta2: 0.98
mask_time_prob: 0.05
freeze_feature_encoder: false
use_cpu: true
"""


def klaam(*words, **environment):
    command = [sys.executable, "-m", "klaam_pipeline", *words]
    result = subprocess.run(command, env=os.environ | environment, stdout=subprocess.PIPE, check=True)
    return result.stdout.decode()


def prepare_and_push():
    making.spelling_corpus(Path("tones"), {"train": 10, "dev": 3}, seed=0)
    with Path("tones/train.jsonl").open("a", encoding="utf-8") as manifest:
        manifest.write('{"id": "backwards", "audio": "train.wav", "start": 2, "end": 1, "text": "لا"}\n')
    klaam("prepare", "tones", "--output_dir=prepared", "--min_seconds=0.1", "--max_seconds=25")
    with Hub() as hub:
        Thread(target=hub.serve_forever, daemon=True).start()
        klaam("push", "prepared", "me/tones", HF_ENDPOINT=hub.url, HF_TOKEN=TOKEN, HF_HUB_DISABLE_XET="1")
        hub.shutdown()
    for name, content in hub.repos["dataset", "me/tones"].files.items():
        if name.startswith("data/dev"):
            making.write(Path("pushed", name), content)
    shutil.copy("tones/dev.wav", "dev.wav")
    shutil.rmtree("tones")


def train():
    making.tiny_model(Path("base"), hidden_size=16, intermediate_size=16, conv_dim=[16, 8])
    making.write(Path("recipe.yaml"), RECIPE)
    klaam("train", "--recipe=recipe.yaml", "--output_dir=finished")
    # What a kill after the first checkpoint leaves.
    Path("interrupted").mkdir()
    for name in ("klaam_run.json", "plan.json", "recipe.yaml", "left_out.jsonl"):
        shutil.copy(Path("finished", name), "interrupted")
    Path("finished/checkpoint-396").rename("interrupted/checkpoint-396")
    for checkpoint in Path("finished").glob("checkpoint-*"):
        shutil.rmtree(checkpoint)


def decode():
    klaam("lm", "prepared", "--output=lm.arpa", "--order=2")
    klaam("tune", "prepared", "--model=finished", "--lm=lm.arpa")
    klaam("evaluate", "prepared", "--model=finished", "--lm=lm.arpa", "--output_dir=evaluation")
    making.write(Path("dev.txt"), klaam("transcribe", "dev.wav", "--model=finished"))


def record_flags():
    flags = {command: re.findall(r"^  (--\w+)", klaam(command, "--help"), re.M) for command in COMMANDS}
    lines = [f'  "{command}": {json.dumps(names)}' for command, names in flags.items()]
    making.write(Path("flags.json"), "{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    os.environ["PYTHONPATH"] = str(Path.cwd())
    Path(sys.argv[1]).mkdir(parents=True)
    os.chdir(sys.argv[1])
    prepare_and_push()
    train()
    decode()
    record_flags()
    # Reports are large, and `report` writes them again.
    for file in [*Path().rglob("report.html"), *Path().rglob("*.lock")]:
        file.unlink()
