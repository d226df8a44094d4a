"""Marks that corpora and subtitles put among the words, and that nobody says."""

import re

from klaam_pipeline.text.alternatives import first_alternatives
from klaam_pipeline.text.tags import strip_tags

_UNCLEAR_WORDS = (
    r"غير[\s_ـ]*(?:واضح|مفهوم|مسموع)ة?|unk|inaudible|unintelligible|indistinct|unclear|spoken_noise|crosstalk"
)
# In brackets, these describe a sound. Other words in brackets are names and quotations, and are spoken.
_SOUND_WORDS = (
    "موسيق[ىيا]ة?|تصفيق|[يت]?ضحك(?:ة|ات|ون)?|[يت]بكي|بكاء|صراخ|[يت]صرخ|[يت]?سعا?ل|[يت]?تنهي?دة?|صمت|سكوت|فراغ|"
    "ضجيج|ضوضاء|هتاف(?:ات)?|رنين|همهمة|تردد|تداخل|[يت]غني|غناء|أغنية|مؤثرات|"
    "music|applause|laugh(?:s|ter|ing)?|noise|sil(?:ence)?|cough(?:s|ing)?|sighs?|breath|blank_audio|"
    "cheering|singing|%?hesitation|overlap|non-?speech"
)
_SOUND_QUALIFIERS = "صوت|أصوات|كلام|هادئة|حزينة|حماسية|صاخبة|تصويرية|خلفية|الجمهور|حار|عال|عالي|طويل|و"
_DESCRIPTION = re.compile(
    rf"(?:(?:{_SOUND_QUALIFIERS})\s+)*(?:ال)?(?:{_SOUND_WORDS}|{_UNCLEAR_WORDS})"
    rf"(?:[\s,،-]+و?(?:{_SOUND_WORDS}|{_SOUND_QUALIFIERS})){{0,4}}",
    re.IGNORECASE,
)
_BEGINS_AS_DESCRIPTION = re.compile(rf"(?:{_SOUND_WORDS}|{_UNCLEAR_WORDS}|صوت|أصوات)\b", re.IGNORECASE)
_BRACKETED = re.compile(r"\[([^][]{1,80})\]|\(([^()]{1,80})\)")
_DIACRITICS = re.compile("[\u064b-\u0652]")

_MARK = re.compile(
    r"(?:@@@|###)\S*"  # MGB's, for a sound and for overlapping or unclear speech
    r"|#?غير[_ـ]?واضح\b|#غير واضح"  # SADA's. With a space and no #, these are ordinary words.
    r"|<[/a-zA-Z_ ,-]{2,30}>|\(%\w+\)|(?<!\S)%[A-Za-z]{2,}"  # NIST's, such as <male> and (%HESITATION)
    r"|[\[(]?\b(?:speaker|spk)[ _-]?\d+(?:[\])]:?| ?:)|[\[(]?\b(?:ال)?متحدثة?[ _-]?\d+(?:[\])]:?| ?:)"
    r"|^\s*\[[^][]{1,40}\] ?:",  # a speaker's name
    re.IGNORECASE,
)
_UNCLEAR = re.compile(
    rf"[\[(<]\s*(?:كلام\s+)?(?:{_UNCLEAR_WORDS}|\?+|؟+)\s*[\])>]|[#@](?:{_UNCLEAR_WORDS})|غير[_ـ]?واضح\b"
    r"|(?-i:(?<!\S)UNK(?!\S))|\(\(\s*\)\)",
    re.IGNORECASE,
)


def strip_marks(text: str) -> str:
    """Return a transcript without its tags, descriptions of sounds and speakers' labels."""
    text = _MARK.sub(" ", first_alternatives(strip_tags(text)))
    return _BRACKETED.sub(lambda match: " " if _is_description(match) else match[0], text)


def has_unclear_speech(text: str) -> bool:
    """Return whether a mark says that the clip has words which its transcript lacks."""
    return _UNCLEAR.search(text) is not None


def _is_description(bracketed: re.Match[str]) -> bool:
    content = _DIACRITICS.sub("", bracketed[1] or bracketed[2]).strip(" .!…♪")
    if _DESCRIPTION.fullmatch(content):
        return True
    # Subtitles keep square brackets for sounds, so there any words may follow the first.
    return bool(bracketed[1] and _BEGINS_AS_DESCRIPTION.match(content))
