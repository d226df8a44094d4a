"""scripts/rebuild_result.py, on miniatures. Every source is always given, so no default URL is fetched."""

import gzip
import json
import shutil
import sys
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
import yaml

from klaam_pipeline.config.options import CorpusOptions
from klaam_pipeline.prepare import corpus
from scripts import rebuild_result
from scripts.rebuild_result import MASC_TEST_VIDEOS
from tests.making import ROOT, run_process, tiny_model, write
from tests.miniatures import append, audio

QUOTING = 'قال: "إلى اللقاء"'


def reader(root):
    for split in ("train", "val", "test"):
        for number in range(2):
            audio(root / f"data/records/{split}/{split}_{number}.wav", 2)
            append(root / "data/raw_text_file.txt", f"{split}_{number}:{QUOTING}")
    audio(root / "data/records/train/untranscribed.wav", 2)
    append(root / "data/raw_text_file.txt", "unrecorded:أهلا بكم")


def commonlanguage(root):
    for language in ("Arabic", "Basque"):
        for split in ("train", "dev", "test"):
            lines = ["\tclient_id\tpath\tsentence\tage\tgender"]
            for number in range(2):
                speaker, clip = f"{split}_sp_{number}", f"{language}_{split}_{number}.wav"
                audio(root / language / split / speaker / clip, 2)
                lines.append(f'{number}\t{speaker}\t{clip}\t"قال: ""إلى اللقاء"""\ttwenties\tmale')
            write(root / language / f"{split}.csv", "\n".join(lines).encode("utf-16"))


def masc(root):
    def video(name, table, channel, text):
        audio(root / f"audios/{name}.wav", 2)
        write(root / f"subtitles/{name}.ar.vtt", f"WEBVTT\n\n00:00:00.200 --> 00:00:01.800\n{text}\n")
        if not (root / f"subsets/{table}.csv").exists():
            append(root / f"subsets/{table}.csv", "video_id,category,channel_id")
        append(root / f"subsets/{table}.csv", f"{name},\"['News', 'Music']\",{channel}")

    for number, name in enumerate(MASC_TEST_VIDEOS):
        video(name, "clean_train", f"tested-{number % 3}", "نص الاختبار")
    video("same-channel", "noisy_train", "tested-1", "من قناة الاختبار")
    video("no-channel", "clean_train", "", "من قناة مجهولة")
    video("official-test", "clean_test_meta", "other", "من الاختبار الرسمي")
    video("clean", "clean_train", "other", "ما حكم الدين")
    video("noisy", "noisy_train", "another", "يسأل ويقول")
    append(root / "subsets/clean_train.csv", "not-downloaded,News,other")
    write(root / "subsets/clean_test.csv", "video_id,start,end,text\nofficial-test,0.2,1.8,نص\n")


@pytest.fixture
def sources(tmp_path):
    """The folder of each source, by its flag."""
    makers = {"masc": masc, "commonlanguage": commonlanguage, "ahmed": reader, "abubakr": reader}
    folders = {name: tmp_path / "my sources" / name for name in makers}
    for name, make in makers.items():
        make(folders[name])
    return folders


def as_flags(sources):
    return [f"--{name}={source}" for name, source in sources.items()]


@pytest.fixture
def lay_out(sources, tmp_path, monkeypatch, capsys):
    """Runs the script up to training, and returns its exit code and its messages."""

    def run(**changed):
        words = [str(tmp_path / "work"), "--corpora_only", *as_flags(sources | changed)]
        monkeypatch.setattr(sys, "argv", ["rebuild_result.py", *words])
        try:
            rebuild_result.main()
        except SystemExit as stop:
            return stop.code, capsys.readouterr().err
        return 0, capsys.readouterr().err

    return run


class Files(SimpleHTTPRequestHandler):
    def copyfile(self, source, output):
        output.write(source.read(100 if self.server.cuts_short else -1))

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves the test's folder on loopback."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Files, directory=tmp_path)) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.cuts_short = False
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def archive(folder, kind, destination):
    return shutil.make_archive(destination / folder.name, kind, folder.parent, folder.name)


def segments(path):
    whole = corpus.read(str(path), CorpusOptions())
    assert not whole.rejections
    return whole.segments


def clips_by_split(path):
    found = {}
    for segment in segments(path):
        found.setdefault(segment.split, set()).add(segment.audio.path.stem)
    return found


def test_folders_archives_and_downloads_become_the_readmes_corpora(sources, lay_out, server, tmp_path):
    archive(sources["commonlanguage"], "gztar", tmp_path)
    url = f"{server.url}/commonlanguage.tar.gz?download=1"
    code, said = lay_out(commonlanguage=url, ahmed=archive(sources["ahmed"], "zip", tmp_path))
    assert code == 0, said
    corpora = tmp_path / "work/corpora"
    assert clips_by_split(corpora / "commonlanguage") == {
        "train": {"Arabic_train_0", "Arabic_train_1"},
        "dev": {"Arabic_dev_0", "Arabic_dev_1"},
    }
    for name in ("ahmed", "abubakr"):
        assert clips_by_split(corpora / "read" / name) == {
            "train": {"train_0", "train_1", "test_0", "test_1"},
            "dev": {"val_0", "val_1"},
        }
        assert f"{name}: clips without text: 1; lines without a clip in train/, val/ or test/: 1" in said
    for path in ("commonlanguage/train.tsv", "read/ahmed"):
        assert {segment.text for segment in segments(corpora / path)} == {QUOTING}
    assert {segment.recording for segment in segments(corpora / "masc")} == set(MASC_TEST_VIDEOS)


def captions(tmp_path):
    return gzip.decompress((tmp_path / "work/corpora/captions.txt.gz").read_bytes()).decode().splitlines()


def test_no_caption_can_be_of_a_test_channel(lay_out, tmp_path):
    _, said = lay_out()
    assert sorted(captions(tmp_path)) == ["ما حكم الدين", "يسأل ويقول"]
    assert "subtitles are missing or broken: 1" in said


def test_captions_end_at_their_number_of_words(lay_out, tmp_path, monkeypatch):
    monkeypatch.setattr(rebuild_result, "CAPTION_WORDS", 2)
    lay_out()
    assert len(captions(tmp_path)) == 1


def test_a_download_that_is_cut_short_is_not_kept_and_the_same_command_goes_on(
    sources, lay_out, server, tmp_path
):
    archive(sources["abubakr"], "zip", tmp_path)
    server.cuts_short = True
    code, said = lay_out(abubakr=f"{server.url}/abubakr.zip")
    assert code == 2
    assert "cut short; try again, or download it yourself and give it as --abubakr" in said
    assert not list((tmp_path / "work/downloads").iterdir())

    server.cuts_short = False
    code, said = lay_out(abubakr=f"{server.url}/abubakr.zip")
    assert code == 0, said
    assert "ahmed: is there already" in said
    assert "abubakr: 4 clips in train" in said


@pytest.mark.parametrize(
    ("missing", "message"),
    [
        ("masc/subsets/*", "give the folder of MASC"),
        (f"masc/audios/{MASC_TEST_VIDEOS[3]}.wav", f"the test video {MASC_TEST_VIDEOS[3]}"),
        ("masc/subtitles/[cn]*", "has captions only of the test channels"),
        ("ahmed/data/*.txt", "has 0 files named data/raw_text_file.txt"),
        ("ahmed/data/records/val/*", "has no transcribed clips for dev"),
        ("commonlanguage/Arabic/dev/dev_sp_1/*", "lacks dev/dev_sp_1/Arabic_dev_1.wav"),
    ],
)
def test_an_incomplete_source_is_refused(missing, message, lay_out, tmp_path):
    for file in (tmp_path / "my sources").glob(missing):
        file.unlink()
    code, said = lay_out()
    assert code == 2
    assert message in said
    assert not (tmp_path / "work/corpora/commonlanguage").exists()


def test_a_file_that_is_no_archive_is_refused(lay_out, tmp_path):
    code, said = lay_out(ahmed=write(tmp_path / "ahmed.zip", "<html>Sign in</html>"))
    assert code == 2
    assert "ahmed.zip: is not a sound zip or tar archive" in said


@pytest.mark.slow
def test_the_script_trains_by_the_open_vocabulary_recipe_and_scores_both_test_sets(sources, tmp_path):
    model = tiny_model(tmp_path / "model", "w2v-bert", head=False)
    flags = [f"--model={model}", "--max_steps", "4", "--preprocessing_num_workers=1"]
    command = [sys.executable, ROOT / "scripts/rebuild_result.py", "my work", *as_flags(sources), *flags]
    result = run_process(*command, cwd=tmp_path, HF_HOME=str(tmp_path / "home"))
    assert result.returncode == 0, result.stderr
    run = tmp_path / "my work/run"
    trained = json.loads((run / "plan.json").read_text())["corpora"]
    assert {row["name"]: row["clips"] for row in trained} == {"commonlanguage": 2, "ahmed": 4, "abubakr": 4}
    recipe = yaml.safe_load((run / "recipe.yaml").read_text())
    assert recipe["lm_text"] == [str(tmp_path / "my work/corpora/captions.txt.gz")]
    assert recipe["normalization"] == "spoken"
    for name, clips in {"commonlanguage": 2, "masc": 12}.items():
        metrics = json.loads((run / "scores" / name / "metrics.json").read_text())
        assert metrics["normalization"] == "folded"
        assert metrics["utterances"] == clips
