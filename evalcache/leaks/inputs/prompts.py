"""The question in a prompt, without the few-shot examples and instructions around it."""

import dataclasses
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from evalcache.leaks.inputs.layout import Item
from evalcache.leaks.words import SHORTEST_WORDS, length_in_words

# What opens a line of a template, such as "Question:" or "(B)".
_OPTION = r"\(?[A-Z][.)]|\([a-z]\)"
_LABEL = re.compile(
    rf"^[ \t#*]*({_OPTION}|[^\W\d][\w ]{{0,24}}[:\uff1a])(?:[ \t]+|$|(?<=\uff1a))", re.M
)
_BLANK_LINES = re.compile(r"\n[ \t]*\n\s*")
_SEAM = re.compile(r"((?<=[.?!:])[ \t]+|\s*\n\s*)")
_FEWEST_FOR_TEMPLATE = 4
_MOST = 0.8
_LABEL_WORDS = 2.5


def unframed(items: list[Item]) -> list[Item]:
    """Frees the questions of a set from what most of them have before and after."""
    places = [n for n, item in enumerate(items) if len(item.question) == 1]
    prompts = [items[n].question[0] for n in places]
    if len(set(prompts)) < _FEWEST_FOR_TEMPLATE:
        return items
    asked = _without_examples(prompts)
    items = list(items)
    for n, prompt, last, bare in zip(places, prompts, asked, _without_frame(asked), strict=True):
        if bare != prompt and _stands_alone(bare, last):
            items[n] = dataclasses.replace(items[n], question=[bare], framed=last)
        elif last != prompt:
            items[n] = dataclasses.replace(items[n], question=[last])
    return items


def _stands_alone(bare: str, framed: str) -> bool:
    """A short text is known only by its instructions, but a question needs no "Q:" and "A:"."""
    length = length_in_words(bare)
    is_labelled = (
        bare.rstrip().endswith(("?", "\uff1f")) and length_in_words(framed) <= length + _LABEL_WORDS
    )
    return length >= SHORTEST_WORDS or is_labelled


def taken_apart(prompts: Sequence[str]) -> Iterator[Item]:
    """The prompts of one task, which a harness has built from the fields of its items."""
    asked = _without_examples(prompts)
    has_cue = asked != list(prompts)
    bare = _without_frame(asked) if len(set(asked)) > 1 else asked
    counts = Counter(label for text in asked for label in set(_LABEL.findall(text)))
    labels = {label for label, count in counts.items() if count >= _MOST * len(asked)}
    parts = [
        _split(text or whole, labels, has_cue) for text, whole in zip(bare, asked, strict=True)
    ]
    holders = Counter(
        text for texts, _ in {(tuple(t), tuple(o)) for t, o in parts} for text in set(texts)
    )
    for (texts, options), whole in zip(parts, asked, strict=True):
        *before, question = texts or [whole]
        if holders[question] == 1 and length_in_words(question) >= SHORTEST_WORDS:
            before = [text for text in before if holders[text] == 1]
        yield Item([question], [before] if before else [], options, framed=whole)


def _split(prompt: str, labels: set[str], has_cue: bool) -> tuple[list[str], list[str]]:
    """Its texts and its options. Examples without a cue stand apart only as paragraphs."""
    has_options = any(re.fullmatch(_OPTION, label) for label in labels)
    starts = [
        found
        for found in _LABEL.finditer(prompt)
        if found[1] in labels or (has_options and re.fullmatch(_OPTION, found[1]))
    ]
    ends = [found.start() for found in starts] + [len(prompt)]
    texts = [prompt[: ends[0]]]
    options: list[str] = []
    for found, end in zip(starts, ends[1:], strict=True):
        is_option = has_options and re.fullmatch(_OPTION, found[1])
        (options if is_option else texts).append(prompt[found.end() : end])
    if not (has_cue or starts):
        texts = _BLANK_LINES.split(prompt)
    return [t.strip() for t in texts if t.strip()], [o.strip() for o in options if o.strip()]


def _without_examples(prompts: Sequence[str]) -> list[str]:
    """A prompt ends with a cue such as "Answer:", and each example has that before its answer."""
    endings = Counter(prompt.rstrip().rpartition("\n")[2] for prompt in prompts)
    [(line, count)] = endings.most_common(1) or [("", 0)]
    # A line that differs between prompts, such as "Output: 5", is an item's own.
    cue = _opener(line)
    is_open = count > max(len(prompts) / 2, 1) or (len(prompts) == 1 and line.endswith(cue))
    if not (cue and is_open) or re.fullmatch(_OPTION, cue):
        return list(prompts)
    # For each prompt, the paragraphs from its last example's answer on.
    tails = {}
    for prompt in prompts:
        starts = [found.start() for found in _LABEL.finditer(prompt) if found[1] == cue]
        if starts[1:] and (breaks := list(_BLANK_LINES.finditer(prompt, starts[-2], starts[-1]))):
            tails[prompt] = [prompt[found.end() :] for found in breaks]
    # An answer may have paragraphs too, so a label that opens most questions is the better mark.
    openers = Counter(
        label for each in tails.values() for label in dict.fromkeys(map(_opener, each))
    )
    usual = {label for label, count in openers.items() if count >= _MOST * len(tails)} - {"", cue}
    return [
        next(
            (tail for tail in tails[p] if _opener(tail) in usual and _is_reused(tail, p)),
            tails[p][0],
        )
        if p in tails
        else p
        for p in prompts
    ]


def _opener(text: str) -> str:
    return found[1] if (found := _LABEL.match(text)) else ""


def _is_reused(tail: str, prompt: str) -> bool:
    return _opener(tail) in prompt[: -len(tail)]


def _without_frame(prompts: Sequence[str]) -> list[str]:
    """Takes off each first or last sentence that most of the prompts have in that place."""
    distinct = list(dict.fromkeys(prompts))
    sample = [_SEAM.split(prompt.strip()) for prompt in distinct[:: len(distinct) // 200 + 1]]
    start = "".join(_common(sample))
    end = "".join(reversed(_common([parts[::-1] for parts in sample])))
    if not (start or end):
        return list(prompts)
    return [prompt.strip().removeprefix(start).removesuffix(end) for prompt in prompts]


def _common(prompts: list[list[str]]) -> list[str]:
    """The sentences, each with the space after it, that most of these begin with."""
    common: list[str] = []
    left = prompts
    for place in itertools.count(0, 2):
        counts = Counter((parts[place], parts[place + 1]) for parts in left if parts[place + 1 :])
        [(pair, count)] = counts.most_common(1) or [(("", ""), 0)]
        if count <= max(len(prompts) / 2, 1):
            break
        common += pair
        left = [parts for parts in left if tuple(parts[place : place + 2]) == pair]
    return common
