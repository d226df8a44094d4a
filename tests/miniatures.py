"""A miniature of each corpus, in its own layout. Every split has two recordings of these sentences."""

from xml.sax.saxutils import escape

from klaam_pipeline.text import to_buckwalter
from tests.making import noise, recording, write

LINES = [(0.5, 2.0, "أهلا بكم"), (3.0, 4.25, "إلى اللقاء يا مؤمن")]


def audio(path, seconds=5):
    recording(path, noise(seconds, list("/".join(path.parts[-3:]).encode())))


def recordings(prefix):
    """Return the split and name of each of the four recordings."""
    return [(split, f"{prefix}-{split[0]}{number}") for split in ("train", "dev") for number in range(2)]


def append(path, line):
    existing = path.read_text(encoding="utf-8") if path.exists() else ""
    write(path, f"{existing}{line}\n")


def xml(name, buckwalter=False, wmer=12.5):
    """Return one programme's transcript in MGB-2's schema."""
    segments = []
    for number, (start, end, text) in enumerate(LINES):
        words = escape(escape(to_buckwalter(text))) if buckwalter else text
        elements = "".join(f'<element type="word">{word}</element>' for word in ["", *words.split()])
        segments.append(
            f'<segment id="{name.replace("-", "_")}_utt_{number}" who="TRS_speaker1" starttime="{start}" '
            f'endtime="{end}" WMER="{wmer}">{elements}</segment>\n'
        )
    return (
        '<?xml version="1.0" encoding="utf-8"?>\n<!DOCTYPE transcript SYSTEM "transcript.dtd">\n'
        f'<transcript><head><recording filename="{name}"/></head><body>\n'
        f'<segments annotation_id="transcript_align">\n{"".join(segments)}</segments></body></transcript>'
    )


def mgb2_id(name, start, end):
    return f"{name.replace('-', '_')}_spk-0001_seg-{round(start * 100):07}:{round(end * 100):07}"


def mgb2(root):
    for split, name in recordings("0A1B-2C3D"):
        audio(root / split / f"wav/{name}.wav")
        write(root / split / f"xml/utf8/{name}.xml", xml(name))
        write(root / split / f"xml/bw/{name}.xml", xml(name, buckwalter=True))
        if split == "dev":
            append(root / "dev/wav.scp", f"{name} wav/{name}.wav")
            for start, end, text in LINES:
                id = mgb2_id(name, start, end)
                append(root / "dev/text.non_overlap_speech", f"{id} {to_buckwalter(text)}")
                append(root / "dev/segments.non_overlap_speech", f"{id} {name} {start} {end}")


def qasr(root):
    for split, name in recordings("0A1B-2C3D"):
        audio(root / f"wav/{name}.wav")
        if split == "train":
            write(root / f"release/train_20210109/xml/{name}.xml", xml(name))
        else:
            for start, end, text in LINES:
                append(root / "release/dev/text.verbatim.nonoverlap", f"{mgb2_id(name, start, end)} {text}")


def mgb3(root):
    for split, name in recordings("comedy_first_12min"):
        audio(root / f"wav/{name}.wav")
        for annotator in ("Alaa", "Ali"):
            folder = root / {"train": "adapt", "dev": "dev"}[split] / annotator
            for start, end, text in LINES:
                append(folder / "text_noverlap.bw", f"{name}_{start:.3f}_{end:.3f} {to_buckwalter(text)}")


def mgb5(root, layout="release"):
    for split, name in recordings("Comedy_2T_o-Yv"):
        audio(root / split / f"wavs/{name}.wav")
        for start, end, text in LINES:
            id = f"{name}_annotator_1_{start}_{end}"
            file = {
                "release": f"{split}.txt.bw",
                "pieces": f"all_files/{name}.txt",
                "joined": "text_noverlap.txt",
            }[layout]
            append(root / split / file, f"{id} {to_buckwalter(text)}")
            if layout == "release":
                append(root / split / f"{split}.segments.bw", f"{id} {name} {start} {end}")


def common_voice(root):
    folder = root / "cv-corpus/ar"
    for table in ("train", "dev", "validated", "invalidated"):
        append(folder / f"{table}.tsv", "client_id\tpath\tsentence\tup_votes")
    append(folder / "clip_durations.tsv", "clip\tduration[ms]")
    for split, name in recordings("common_voice_ar"):
        for number, (start, end, text) in enumerate(LINES):
            audio(folder / f"clips/{name}{number}.mp3", end - start)
            append(folder / "clip_durations.tsv", f"{name}{number}.mp3\t1500")
            for table in (split, "validated"):
                append(folder / f"{table}.tsv", f"by-{name}\t{name}{number}.mp3\t{text}\t2")


def masc(root):
    for split, name in recordings("-y_T"):
        audio(root / f"audios/{name}.wav")
        cues = "".join(f"\n00:00:{start:06.3f} --> 00:00:{end:06.3f}\n{text}\n" for start, end, text in LINES)
        write(root / f"subtitles/{name}.ar.vtt", f"WEBVTT\n{cues}")
        subset = "clean" if name.endswith("0") else "noisy"
        ending = "_meta" if split == "dev" else ""
        write(root / f"subsets/{subset}_{split}{ending}.csv", f"video_id,category\n{name},News\n")


def sada(root):
    header = "FileName,SegmentID,SegmentLength,SegmentStart,SegmentEnd,GroundTruthText,ProcessedText,Speaker"
    header += ",SpeakerDialect,SpeakerGender,SpeakerAge,Environment"
    for table in ("train", "valid"):
        append(root / f"{table}.csv", header)
    for split, name in recordings("6k_SBA"):
        audio(root / f"batch_1/{name}.wav")
        for start, end, text in LINES:
            times = f"{end - start},{start},{end}"
            row = f'batch_1/{name}.wav,{name}-seg_{start},{times},"{text}, x",{text},Speaker1'
            row += ",Najdi,Male,Adult,Clean"
            append(root / ("train.csv" if split == "train" else "valid.csv"), row)


def fleurs(root):
    folder = root / "data/ar_eg"
    for split, name in recordings("1234"):
        for number, (start, end, text) in enumerate(LINES):
            audio(folder / f"audio/{split}/{name}{number}.wav", end - start)
            append(
                folder / f"{split}.tsv", f'{number}\t{name}{number}.wav\t"{text}.\t{text}\tx |\t24000\tMALE'
            )


def adi5(root):
    for split, name in recordings("show"):
        for start, end, _ in LINES:
            audio(
                root / split / ["EGY", "NOR"][int(name[-1])] / f"{name}__{start:.2f}_{end:.2f}.wav",
                end - start,
            )


def adi17(root):
    for split, name in recordings("2Xw_Q"):
        dialect = ["ALG", "EGY"][int(name[-1])]
        audio(root / f"videos/{name}.wav")
        append(root / f"data/{split}/utt2lang", f"{name} {dialect}")
        for start, end, _ in LINES:
            id = f"{name}_{round(start * 100):06}-{round(end * 100):06}"
            append(root / f"data/{split}/segments", f"{id} {name} {start} {end}")
            append(root / f"data/{split}_segments/utt2lang", f"{id} {dialect}")


def dialects(root):
    for corpus in (mgb3, mgb5, common_voice):
        corpus(root / corpus.__name__)


CORPORA = {corpus.__name__: corpus for corpus in (mgb2, qasr, mgb3, mgb5, common_voice, masc, sada, fleurs)}
