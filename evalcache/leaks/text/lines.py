"""Tells whether a match fills a whole line, or a whole turn of a chat that is written as text.

A short question may be a stock phrase, so it counts as a copy only where it stands by itself.
"""

import re

from evalcache.leaks.text.markup import INLINE_TAGS, TAG, decode_escapes

# This many characters are examined on each side of a match.
_CONTEXT_CHARACTERS = 160
# A chat template's marks, such as <|user|> and [INST], separate turns as a line break does.
_BREAK = re.compile(
    r"[\r\t]| \| |<[|\uff5c][^<>]{1,32}>|\[/?[A-Za-z_ ]{1,20}\]|\u3010\w{1,8}\u3011|###"
)
_NUMBER = r"(?:[A-Za-z]{0,8} ?\d+|[A-Za-z])[.)\u3001\uff09\uff0e]"
_COLON = "[:\uff1a]"
# A line may open with a number, a letter or a role, and anything up to a colon is a label.
_OPENING = re.compile(
    rf"[\W_]*(?:{_NUMBER}|(?i:user|human|q -) )?[\W_]*"
    rf"|.*(?:(?<!\d){_COLON}|{_COLON}(?=\W|(?<=\uff1a)))[\W_]*"
)
# The next turn may follow on the same line. Without a full stop, only a usual label opens one.
_CLOSING = re.compile(
    rf"""[\W_]*$|[\W_]*[.?!"'\u3002\uff01\uff1f][\W_]*\w{{1,12}}(?: \w{{1,12}})?\W{{0,2}}{_COLON}"""
    rf"|(?:\W+(?:A|(?i:answer|assistant|response))|\W*\u56de?\u7b54\u6848?){_COLON}"
)
_SENTENCE_GOES_ON = re.compile(r"\w [a-z]+[,:]?\s+$")
_LINE_WRAPS = re.compile(r" *\n[a-z]+\b(?!:)")
_SECOND_OPTION = re.compile(r"^\W*B[.):\u3001\uff0e]", re.MULTILINE)


def opens_a_line(text: str, start: int, item: str) -> bool:
    """Return whether only a label precedes, on its line, the copy of `item` at offset `start`."""
    before = _with_line_breaks(text[max(start - _CONTEXT_CHARACTERS, 0) : start])
    # A colon or a line break may fall inside a sentence, and the copy then lacks its capital.
    if item[0].isupper() and text[start].islower() and _SENTENCE_GOES_ON.search(before):
        return False
    return bool(_OPENING.fullmatch(before.rpartition("\n")[2]))


def closes_a_line(text: str, end: int, item: str) -> bool:
    """Return whether the line or turn ends with the copy of `item` that ends at offset `end`."""
    after = _with_line_breaks(text[end : end + _CONTEXT_CHARACTERS])
    # Where a longer sentence is wrapped, the copy lacks its full stop.
    if item.rstrip()[-1] in ".?!" and _LINE_WRAPS.match(after):
        return False
    return bool(_CLOSING.match(after.partition("\n")[0]))


def lists_options(text: str) -> bool:
    """Return whether the text has a line such as "B. Paris", as a multiple-choice question does."""
    return bool(_SECOND_OPTION.search(text))


def _with_line_breaks(text: str) -> str:
    """Return the text with a line break wherever a line, an HTML block or a turn ends."""
    text = TAG.sub(lambda tag: "" if tag[1].lower() in INLINE_TAGS else "\n", decode_escapes(text))
    return _BREAK.sub("\n", text)
