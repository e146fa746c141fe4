"""Tells whether some words make up a whole line, or a whole turn of a chat that is written out."""

import re

from evalcache.leaks.markup import INLINE, TAG, unescaped

_REACH = 160
# A chat template's marks, such as <|user|> and [INST], part turns as a line break does.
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
    """Whether the copy of `item` that starts here has no more than a label before it."""
    before = _broken(text[max(start - _REACH, 0) : start])
    # A colon or a line break may fall inside a sentence, and the copy then lacks its capital.
    if item[0].isupper() and text[start].islower() and _SENTENCE_GOES_ON.search(before):
        return False
    return bool(_OPENING.fullmatch(before.rpartition("\n")[2]))


def closes_a_line(text: str, end: int, item: str) -> bool:
    """Whether the copy of `item` that ends here has no more than the next turn after it."""
    after = _broken(text[end : end + _REACH])
    # Where a longer sentence is wrapped, the copy lacks its full stop.
    if item.rstrip()[-1] in ".?!" and _LINE_WRAPS.match(after):
        return False
    return bool(_CLOSING.match(after.partition("\n")[0]))


def lists_options(text: str) -> bool:
    return bool(_SECOND_OPTION.search(text))


def _broken(text: str) -> str:
    """The text with a line break wherever a line, a block or a turn ends."""
    text = TAG.sub(lambda tag: "" if tag[1].lower() in INLINE else "\n", unescaped(text))
    return _BREAK.sub("\n", text)
