"""Marks that corpora and subtitles put among the words, and that nobody says."""

import html
import re

from klaam_pipeline.text.alternatives import first_alternatives
from klaam_pipeline.text.spelling import plain_letters, strip_tags

_UNCLEAR_WORDS = (
    r"غير[\s_ـ]*(?:واضح|مفهوم|مسموع)[ةه]?|"
    "unk|inaudible|unintelligible|indistinct|unclear|spoken_noise|crosstalk"
)
# In brackets, these describe a sound. Other words in brackets are names and quotations, and are spoken.
_SOUND_WORDS = (
    "موسيق[ىيا]ة?|تصفيق|[يت]?ضحك(?:[ةه]|ات|ون)?|[يت]بكي|بكاء|صراخ|[يت]صرخ|[يت]?سعا?ل|[يت]?تنهي?دة?|صمت|سكوت|فراغ|"
    "ضجيج|ضوضاء|هتاف(?:ات)?|رنين|همهمة|تردد|تداخل|[يت]غني|غناء|[أا]غني[ةه]|مؤثرات|"
    "music|applause|laugh(?:s|ter|ing)?|noise|sil(?:ence)?|cough(?:s|ing)?|sighs?|breath|blank_audio|"
    "cheering|singing|%?hesitation|overlap|non-?speech"
)
_SOUND_QUALIFIERS = (
    "صوت|[أا]صوات|كلام|(?:هادئ|حزين|حماسي|صاخب|تصويري|خلفي|صوتي)[ةه]|الجمهور|حار|عال|عالي|طويل|و"
)
_DESCRIPTION = re.compile(
    rf"(?:(?:{_SOUND_QUALIFIERS})\s+)*(?:ال)?(?:{_SOUND_WORDS}|{_UNCLEAR_WORDS})"
    rf"(?:[\s,،-]+و?(?:{_SOUND_WORDS}|{_SOUND_QUALIFIERS})){{0,4}}"
    r"|موسيق[ىي] (?!ال)\w+ي[ةه]",  # an adjective, where موسيقى الجاز would be a subject
    re.IGNORECASE,
)
_BEGINS_AS_DESCRIPTION = re.compile(
    "(?!فراغ|تردد)"  # with more words, these two have their ordinary meanings
    rf"(?:كلام\s+)?(?:{_SOUND_WORDS}|{_UNCLEAR_WORDS}|صوت|[أا]صوات)\b",
    re.IGNORECASE,
)
_SOUND_OF_SOMETHING = re.compile(r"(?:صوت|[أا]صوات) (?!ال)\w+(?: \w+){0,3}")
_BRACKETED = re.compile(
    r"\[([^][]{1,80})\]|\(([^()]{1,80})\)|<([^<>]{1,80})>|\{([^{}]{1,80})\}|\*+([^*]{1,80})\*+"
)
_DIACRITICS = re.compile("[\u064b-\u0652ـ]")
_VOWEL = re.compile("[\u064e-\u0650]")
_LETTER = re.compile(r"[^\W\d]")

_MAY_HAVE_MARK = re.compile(r"[\[(<{*#@%:&]|واضح|UNK")  # spares most transcripts the patterns below
_HTML_ENTITY = re.compile(r"&(?:nbsp|amp|lt|gt|quot|apos|lrm|rlm|#39);")
_MARK = re.compile(
    r"(?:@@@|###)\S*"  # MGB's, for a sound and for overlapping or unclear speech
    rf"|#(?:{_UNCLEAR_WORDS})\b|غير[_ـ]?واضح\b"  # SADA's. With a space and no #, these are ordinary words.
    r"|<[/a-zA-Z_ ,-]{1,30}>|\(%\w+\)|(?<!\S)%[A-Za-z]{2,}"  # NIST's, such as <male> and (%HESITATION)
    r"|<font [^<>]{1,80}>|\{\\[^{}]{1,80}\}|\b\d\d?:\d\d?:\d\d[.,]\d{3}\b"  # subtitles' styles and times
    r"|[\[(]?\b(?:speaker|spk)[ _-]?\d+(?:[\])]:?| ?:)|[\[(]?\b(?:ال)?متحدثة?[ _-]?\d+(?:[\])]:?| ?:)"
    r"|^\s*\[[^][]{1,40}\] ?:",  # a speaker's name
    re.IGNORECASE,
)
_UNCLEAR = re.compile(
    rf"[\[(<]\s*(?:كلام\s+)?(?:{_UNCLEAR_WORDS}|\?+|؟+)\s*[\])>]|[#@](?:{_UNCLEAR_WORDS})|غير[_ـ]?واضح\b"
    r"|(?-i:(?<!\S)UNK(?!\S))|\(\(\s*\)\)",
    re.IGNORECASE,
)
_UNCLEAR_WORD = re.compile(rf"\b(?:{_UNCLEAR_WORDS})\b", re.IGNORECASE)


def strip_marks(text: str) -> str:
    """Return a transcript without its tags, descriptions of sounds and speakers' labels."""
    if not _MAY_HAVE_MARK.search(text):
        return text
    text = _HTML_ENTITY.sub(lambda entity: html.unescape(entity[0]), text)
    text = _MARK.sub(" ", first_alternatives(strip_tags(text)))
    return _BRACKETED.sub(_without_descriptions, text)


def has_unclear_speech(text: str) -> bool:
    """Return whether a mark says that the clip has words which its transcript lacks."""
    text = plain_letters(text)
    if not _MAY_HAVE_MARK.search(text):
        return False
    return _UNCLEAR.search(text) is not None or any(
        _UNCLEAR_WORD.search(_content(bracketed)) and _is_description(bracketed)
        for bracketed in _BRACKETED.finditer(text)
    )


def _without_descriptions(bracketed: re.Match[str]) -> str:
    if _is_description(bracketed):
        return " "
    # Spoken words in brackets may have a description among them.
    opening, content, closing = bracketed[0].partition(bracketed[bracketed.lastindex or 0])
    return opening + _BRACKETED.sub(_without_descriptions, content) + closing


def _content(bracketed: re.Match[str]) -> str:
    return _DIACRITICS.sub("", bracketed[bracketed.lastindex or 0]).strip(" .!…♪")


def _is_description(bracketed: re.Match[str]) -> bool:
    content = _content(bracketed)
    if _DESCRIPTION.fullmatch(content):
        return True
    if bracketed[1]:
        # Subtitles keep square brackets for sounds, so any words may follow the first. They also put
        # verses there, which are told by their vowels.
        is_vowelled = len(_VOWEL.findall(bracketed[1])) > len(content.split())
        return not is_vowelled and _BEGINS_AS_DESCRIPTION.match(content) is not None
    # After other words, (صوت لبنان) is more likely a name.
    is_first = not _LETTER.search(bracketed.string, 0, bracketed.start())
    return is_first and _SOUND_OF_SOMETHING.fullmatch(content) is not None
