"""A push sends only what it says, and keeps what is there."""

import io
import shutil

import pyarrow.parquet as pq
import pytest
from huggingface_hub import ModelCard, RepoCard

import klaam_pipeline as kp
from klaam_pipeline.hub.cards import EarlierCard
from klaam_pipeline.hub.privacy import without_paths
from tests.making import read_rows, small_corpus, write, write_rows

PERSONS_CARD = "---\nlicense: cc-by-nc-4.0\nextra_gated_prompt: Research only\n---\nPlease cite us.\n"


def shard_rows(repo):
    shards = [content for name, content in repo.files.items() if name.endswith(".parquet")]
    return [row for content in shards for row in pq.read_table(io.BytesIO(content)).to_pylist()]


@pytest.mark.parametrize("card", [PERSONS_CARD, None])
def test_other_splits_and_a_persons_card_stay(tmp_path, cli, loopback_hub, card):
    corpus = small_corpus(tmp_path / "corpus", train=["باب"], test=["مال"])
    for split in ("train", "test"):
        kp.build_dataset(corpus, tmp_path / split, split=split, num_workers=1)
    assert cli("push", tmp_path / "train", "me/clips", "--license=cc-by-nc-4.0")[0] == 0
    repo = loopback_hub.repos["dataset", "me/clips"]
    repo.files["README.md"] = card.encode() if card else repo.files["README.md"] + b"\nPlease cite us.\n"
    for _ in range(2):
        assert cli("push", tmp_path / "test", "me/clips")[0] == 0

    pushed = RepoCard(repo.files["README.md"].decode())
    assert pushed.data["license"] == "cc-by-nc-4.0"
    assert ("extra_gated_prompt" in pushed.data) == bool(card)
    assert pushed.text.count("Please cite us.") == 1
    assert pushed.text.count("## Splits") == 1
    assert {
        split: len(clips) for split, clips in kp.build_dataset("me/clips", cache_dir=tmp_path).items()
    } == {"train": 1, "test": 1}


def test_an_edited_paragraph_stays_and_an_untouched_one_is_replaced():
    first = EarlierCard("", "a/b").updated(
        "---\ntags: [a]\nrate: 1\n---\nOne.\n\n```\nx\n\ny\n```\n\nTwo.\n", forced_keys=()
    )
    edited = first.replace("Two.", "Two, really.").replace("- a", "- mine")
    second = RepoCard(EarlierCard(edited, "a/b").updated("---\ntags: [b]\n---\nThree.\n", forced_keys=()))
    assert second.data.to_dict() == {"tags": ["mine"]}
    assert second.text.split("<!--")[0].split() == ["Three.", "Two,", "really."]


def test_the_card_of_an_earlier_release_is_kept_below_and_loses_its_scores():
    old = "---\nlicense: unknown\nmodel-index: [old]\n---\nfine-tuned from x with klaam-pipeline. Mine.\n"
    card = EarlierCard(old, "a/b").updated("---\nlicense: mit\n---\nNew.\n", forced_keys=())
    assert RepoCard(card).data.to_dict() == {"license": "mit"}
    assert card.index("New.") < card.index("earlier upload") < card.index("Mine.")


@pytest.mark.parametrize(
    ("text", "shared"),
    [
        ("/home/sara/my talks/one.mp4", "one.mp4"),
        ("C:\\Users\\sara\\one.mp4", "one.mp4"),
        ("\\\\server\\sara\\one.mp4", "one.mp4"),
        ("~/sara/one.mp4", "one.mp4"),
        ("../../sara/one.mp4", "one.mp4"),
        ("file:///home/sara/one.mp4", "one.mp4"),
        ("ffmpeg -i '/home/sara/one.mp4' -", "ffmpeg -i 'one.mp4' -"),
        ("from C:\\Users\\Sara Haddad\\Desktop\\one.mp4", "from one.mp4"),
        ("cut from /home/sara/my talks/one.mp4 to /tmp/a/two.wav", "cut from one.mp4 to two.wav"),
        ("ملف:/home/sara/one.wav", "ملف:one.wav"),
        ("see /home/sara/one.wav or https://example.org/a/b", "see one.wav or https://example.org/a/b"),
        *(
            (text, text)
            for text in ["https://example.org/a/b", "12/3/2020", "and/or", "me/clips", "نعم / لا / ربما"]
        ),
    ],
)
def test_only_a_local_paths_folders_are_taken_out(text, shared):
    assert without_paths(text) == shared


def test_no_path_and_no_list_of_names_leaves_with_a_dataset(tmp_path, cli, loopback_hub):
    corpus = small_corpus(tmp_path / "corpus", train=["باب"] * 4)
    rows = [
        row
        | {
            "id": f"{tmp_path}/{number}/a",
            "original": f"{tmp_path}/a.mp4",
            "reader": name,
            "dialect": "Najdi",
        }
        for number, (row, name) in enumerate(
            zip(read_rows(corpus / "train.jsonl"), ["Sara", "Omar"] * 2, strict=True)
        )
    ]
    write_rows(corpus / "train.jsonl", rows)
    kp.build_dataset(corpus, tmp_path / "prepared", num_workers=1)
    code, _, logged = cli("push", tmp_path / "prepared", "me/clips", "--public")
    assert code == 0
    assert logged.index("will be public") < logged.index("Sending")
    repo = loopback_hub.repos["dataset", "me/clips"]
    card = repo.files["README.md"].decode()
    assert tmp_path.name not in card + str(shard_rows(repo))
    assert len({row["id"] for row in shard_rows(repo)}) == 4
    assert "Najdi" in card
    assert "Sara" not in card


def test_no_path_name_or_stray_file_leaves_with_a_model(tmp_path, cli, one_step, loopback_hub):
    corpus = small_corpus(tmp_path / "corpus")
    for file in corpus.glob("*.jsonl"):
        write_rows(file, [row | {"speaker": "Sara"} for row in read_rows(file)])
    times = write(tmp_path / "words.ctm", "train0 1 0.1 0.3 باب\n")
    assert one_step(corpus, f"--word_times={times}", "--group_by=speaker", "--where=speaker=Sara")[0] == 0
    write(tmp_path / "run/secret_config.json", "{}")
    assert cli("push", tmp_path / "run", "me/model")[0] == 0
    files = loopback_hub.repos["model", "me/model"].files
    assert "secret_config.json" not in files
    assert [result.dataset_name for result in ModelCard(files["README.md"].decode()).data.eval_results] == [
        "corpus"
    ] * 2
    assert not [
        name for name, content in files.items() if str(tmp_path).encode() in content or b"Sara" in content
    ]


def test_a_folder_that_holds_both_is_pushed_as_the_command_says(tmp_path, cli, one_step, loopback_hub):
    corpus = small_corpus(tmp_path / "corpus")
    assert one_step(corpus)[0] == 0
    kp.build_dataset(corpus, tmp_path / "prepared", num_workers=1)
    shutil.copytree(tmp_path / "prepared", tmp_path / "run", dirs_exist_ok=True)
    assert "--repo_type" in cli("push", tmp_path / "run", "me/model")[2]
    assert one_step(corpus, "--push_to_hub", "--hub_model_id=me/model")[0] == 0
    repo = loopback_hub.repos["model", "me/model"]
    assert "model.safetensors" in repo.files
    assert not shard_rows(repo)
