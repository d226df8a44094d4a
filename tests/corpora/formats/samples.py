"""The same two cues in each format that pairs a file with a recording, a.wav."""

import json

CUES = [(1.0, 2.5, "أهلا بكم"), (4.0, 6.0, "إلى اللقاء")]


def _each(template):
    return "".join(
        template.format(
            n=n, start=start, end=end, start_ms=round(start * 1000), end_ms=round(end * 1000), text=text
        )
        for n, (start, end, text) in enumerate(CUES)
    )


def _json(key, items):
    return json.dumps({key: items}, ensure_ascii=False, indent=1)


_SLOTS = _each(
    '<TIME_SLOT TIME_SLOT_ID="s{n}" TIME_VALUE="{start_ms}"/>'
    '<TIME_SLOT TIME_SLOT_ID="e{n}" TIME_VALUE="{end_ms}"/>\n'
)
_ANNOTATIONS = _each(
    '<ANNOTATION><ALIGNABLE_ANNOTATION ANNOTATION_ID="a{n}" TIME_SLOT_REF1="s{n}" TIME_SLOT_REF2="e{n}">\n'
    "<ANNOTATION_VALUE>{text}</ANNOTATION_VALUE></ALIGNABLE_ANNOTATION></ANNOTATION>\n"
)
_TRANSLATION = (
    '<TIER TIER_ID="english" PARENT_REF="text">'
    '<ANNOTATION><REF_ANNOTATION ANNOTATION_ID="t" ANNOTATION_REF="a0">'
    "<ANNOTATION_VALUE>welcome</ANNOTATION_VALUE></REF_ANNOTATION></ANNOTATION></TIER>"
)
_CUT = {
    "id": "a",
    "start": 0,
    "supervisions": [
        {"id": str(start), "start": start, "duration": end - start, "text": text} for start, end, text in CUES
    ],
    "recording": {"id": "a", "sources": [{"type": "file", "channels": [0], "source": "a.wav"}]},
}

# By what each shows: its file's name, and its content.
SAMPLES = {
    "srt": ("a.srt", _each("{n}\n00:00:{start:06.3f} --> 00:00:{end:06.3f}\n{text}\n\n")),
    "sbv": ("a.sbv", _each("0:00:{start:06.3f},0:00:{end:06.3f}\n{text}\n\n")),
    "ass": (
        "a.ass",
        "[Events]\nFormat: Layer, Start, End, Style, Name, MarginL, MarginR, MarginV, Effect, Text\n"
        "Comment: 0,0:00:00.00,0:00:01.00,Default,,0,0,0,,ملاحظة\n"
        + _each("Dialogue: 0,0:00:{start:05.2f},0:00:{end:05.2f},Default,,0,0,0,,{{\\i1}}{text}\n"),
    ),
    "ttml": (
        "a.ttml",
        '<tt xmlns="http://www.w3.org/ns/ttml"><body><div>\n'
        + _each('<p begin="00:00:{start:06.3f}" end="{end}s"><span>{text}</span></p>\n')
        + "</div></body></tt>",
    ),
    "ttml in ticks": (
        "a.dfxp",
        '<tt xmlns:ttp="p" ttp:tickRate="1000"><body>\n'
        + _each('<p begin="{start_ms}t" end="{end_ms}t">{text}</p>\n')
        + "</body></tt>",
    ),
    "json3": (
        "a.ar.json3",
        _json(
            "events",
            [
                {"tStartMs": start * 1000, "dDurationMs": (end - start) * 1000, "segs": [{"utf8": text}]}
                for start, end, text in CUES
            ],
        ),
    ),
    "whisper json": (
        "a.json",
        _json("segments", [{"start": start, "end": end, "text": f" {text}"} for start, end, text in CUES]),
    ),
    "whisper.cpp": (
        "a.wav.json",
        _json(
            "transcription",
            [
                {"offsets": {"from": start * 1000, "to": end * 1000}, "text": text}
                for start, end, text in CUES
            ],
        ),
    ),
    "whisper tsv": ("a.tsv", "start\tend\ttext\n" + _each("{start_ms}\t{end_ms}\t{text}\n")),
    "audacity": ("a.txt", _each("{start:f}\t{end:f}\t{text}\n\\\t100.0\t900.0\n")),
    "elan": (
        "a.eaf",
        f"<ANNOTATION_DOCUMENT><TIME_ORDER>\n{_SLOTS}</TIME_ORDER>"
        f'<TIER TIER_ID="text">\n{_ANNOTATIONS}</TIER>'
        f"{_TRANSLATION}</ANNOTATION_DOCUMENT>",
    ),
    "transcriber": (
        "a.trs",
        '<Trans audio_filename="a"><Turn startTime="0" endTime="9">\n'
        + _each('<Sync time="{start}"/>{text}<Event desc="b"/>\n<Sync time="{end}"/>\n')
        + "</Turn></Trans>",
    ),
    "lhotse json": ("cuts.json", json.dumps([_CUT], ensure_ascii=False, indent=1)),
}
