"""What stands for "the answer is" and "Answer:" in languages other than English."""

import re
from collections.abc import Iterable

_NOUNS = (
    *("antwort", "antwoord", "réponse", "respuesta", "resposta", "risposta", "svaret", "svar", "odpowiedź", "odpověď"),
    *("cevap", "jawabannya", "jawaban", "jibu", "đáp án", "ответ", "відповідь", "απάντηση"),
    *("उत्तर", "উত্তর", "الإجابة", "الجواب"),
)
_AFTER_NOUN = r"""(?:\ (?:correc?ta|corretta|giusta|correcte|finale?|cuối\ cùng|akhir|الصحيحة|النهائية))? [*_]{0,3}
    (?: \s?[:：] | \ (?:ist|lautet|est|es|é|è|is|är|er|to|là|adalah|ni|это|—|هي|है)(?!\w) )"""
# Each other word, and what must follow it. "Lösung:", "解答" and "回答" open a worked solution, not an answer.
_PHRASES = {
    "lösung": r"\ (?:ist|lautet)\b",
    "答": r"(?: え[は:：]、? | 案[為选] | (?<![解回]答)[:：] )",
    "正解": "[は:：]、?",
    "选": "(?: (?<=故选) | (?<=正确选)项[是为:：] )",
    "답": r"(?:은|\ ?:)",
    "คำตอบ": "(?:คือ|:)",
}
_MARKER = re.compile(
    "|".join([f"(?:{'|'.join(map(re.escape, _NOUNS))}){_AFTER_NOUN}", *map("".join, _PHRASES.items())]),
    re.VERBOSE | re.IGNORECASE,
)
_WORDS = (*_NOUNS, *_PHRASES)
_ASCII_WORDS = tuple(filter(str.isascii, _WORDS))


def find(text: str) -> Iterable[re.Match[str]]:
    """The markers in `text`, in order."""
    lower = text.lower()
    # Most texts have none, and these tests are many times faster than the regex.
    return _MARKER.finditer(text) if any(map(lower.__contains__, _ASCII_WORDS if text.isascii() else _WORDS)) else ()
