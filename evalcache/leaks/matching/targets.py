"""What a training row must hold to leak an item, worked out from the other items of its set.

A question is enough by itself if it is long and particular to its item. If it is short, or a stem
that could stand in any exam, it needs so much of the item's other text that chance is ruled out.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from evalcache.leaks import signs
from evalcache.leaks.inputs.items import Items
from evalcache.leaks.inputs.layout import Item
from evalcache.leaks.matching.twins import Twins
from evalcache.leaks.words import (
    GRAM,
    LONG_WORDS,
    SHORTEST_WORDS,
    Symbols,
    grams_of,
    has_unspaced,
    length_in_words,
    ranges,
    to_symbols,
    words_of,
)

# A text of more items than this is their template.
MOST_HOLDERS = 3
# A stub, such as "A." or "Thank you", has fewer words and signs, and fewer letters.
_STUB_WORDS, _STUB_LETTERS = 3, 12
_LONGEST_STEM = 24
# A question's own words are in no phrase of this length that another question has.
_PHRASE = 3
_OWN_WORDS, _OWN_WORDS_AFTER_CONTEXT = 2, 7
_LONGEST_WHOLE_VIEW = 400
# Of what does not pose the question, only so much is looked for. It may be whole web pages.
_MOST_ANSWERS, _ANSWER_CHARACTERS = 32, 8000
_MOST_WAYS_AT_ONE_TEXT = 50
# Room for the labels and instructions around a piece.
_SLACK = 8

Group = tuple[int, ...]


class Way(NamedTuple):
    """A row holds a copy if it has all `needed` pieces, and `optional` ones that weigh `lack`."""

    item: int
    needed: Group
    # Any such row has one of these. Only they are searched for.
    anchors: Group
    optional: tuple[tuple[int, float], ...] = ()
    lack: float = 0
    # The text is so short that it counts only as whole lines, fields, messages or rows.
    is_short: bool = False
    # The text is only a part of what makes the item, and only warns.
    is_part: bool = False
    # These pieces must stand close by too, but may have a word changed.
    edited: Group = ()
    # These pieces have only symbols, and must stand close by too.
    figures: Group = ()


class View(NamedTuple):
    """Some of an item's pieces, of which a row may hold most."""

    item: int
    pieces: Group
    # The question that a row must ask, if it is to be removed for this.
    asking: Group
    kind: str = "near"
    is_question: bool = False
    # Of a shared passage, all the items that have it.
    sharers: Sequence[int] = ()

    @property
    def items(self) -> Sequence[int]:
        return self.sharers or [self.item]


class _Pieces(NamedTuple):
    """An item, with each text as its number."""

    question: Group
    contexts: Sequence[Group] = ()
    options: Group = ()
    answers: Group = ()
    others: Sequence[Group] = ()
    framed: Group = ()
    turns: Group = ()
    passages: Sequence[Group] = ()
    # The texts of its question and contexts that have no words.
    figures: Group = ()

    @property
    def posed(self) -> Group:
        return (*itertools.chain(*self.contexts), *self.question, *self.options)


class Targets:
    def __init__(self, items: Items) -> None:
        self.texts: list[str] = []
        numbered: list[_Pieces] = []
        pieces_of_sets = []
        for pool in items.sets:
            numbers: dict[str, int] = {}
            numbered += (_numbered(items.parts[n], numbers, len(self.texts)) for n in pool.items)
            pieces_of_sets.append(range(len(self.texts), len(self.texts) + len(numbers)))
            self.texts += numbers
        self.symbols = to_symbols(self.texts)
        self.words = self.symbols.texts()
        self.lengths = [
            length_in_words(text) if not text.isascii() and has_unspaced(text) else len(words) // 8
            for text, words in zip(self.texts, self.words, strict=True)
        ]
        # For a piece: the symbols that tell it from others, and the answer that may follow it.
        self.telling: dict[int, signs.Telling] = {}
        self.sequels = {
            each.question[-1]: self.texts[each.answers[0]]
            for each in numbered
            if each.question and each.answers and not self.words[each.answers[0]]
        }
        if not all(self.words):
            numbered = list(map(self._filled, numbered))
        self.ways: list[Way] = []
        self.views: list[View] = []
        # For each item: how many words pose it, and the first item that it repeats.
        self.sizes: list[int] = []
        self.originals: list[int] = []
        self.too_short: set[int] = set()
        self.unchecked: set[int] = set()
        for pool, own in zip(items.sets, pieces_of_sets, strict=True):
            members = {item: numbered[item] for item in pool.items}
            asking = (
                itertools.chain(m.question, m.framed, m.turns, *m.contexts)
                for m in members.values()
            )
            twins = Twins(self.texts, self.words, own, set(itertools.chain(*asking)))
            self.telling |= twins.telling
            unsure = {item for item in pool.items if items.parts[item].is_unsure}
            _Planner(self, members, twins).plan(unsure)

    def _filled(self, item: _Pieces) -> _Pieces:
        return _Pieces(
            self._with_words(item.question),
            tuple(filter(None, map(self._with_words, item.contexts))),
            self._with_words(item.options),
            self._with_words(item.answers),
            tuple(filter(None, map(self._with_words, item.others))),
            self._with_words(item.framed),
            self._with_words(item.turns),
            tuple(map(self._with_words, item.passages)),
            tuple(p for p in itertools.chain(item.question, *item.contexts) if self._is_figure(p)),
        )

    def _is_figure(self, piece: int) -> bool:
        return not self.words[piece] and any(signs.outline(self.texts[piece]))

    def _with_words(self, group: Group) -> Group:
        return tuple(piece for piece in group if self.words[piece])

    def size(self, piece: int) -> int:
        return len(self.words[piece]) // 8

    def reach(self, way: Way) -> int:
        """How far from its anchor a copy may go."""
        longest = max((self.size(piece) for piece, _ in way.optional), default=0)
        return self.sizes[way.item] + longest + _SLACK * (len(way.needed) + len(way.optional))

    def length(self, group: Iterable[int]) -> float:
        """Where two pieces meet counts as a word, as a label usually stands there."""
        return sum(self.lengths[piece] + 1 for piece in group) - 1


def _numbered(item: Item, numbers: dict[str, int], first: int) -> _Pieces:
    def group(texts: Sequence[str]) -> Group:
        return tuple([numbers.setdefault(t, first + len(numbers)) for t in texts]) if texts else ()

    def start_of(texts: Sequence[str]) -> Group:
        return group(texts and [text[:_ANSWER_CHARACTERS] for text in texts[:_MOST_ANSWERS]])

    return _Pieces(
        group(item.question),
        tuple(map(group, item.contexts)),
        group(item.options),
        start_of(item.answers),
        tuple(map(start_of, item.others)),
        group([item.framed] if item.framed else ()),
        group(item.turns),
        tuple(map(group, item.passages)),
    )


def _own_shares(texts: Symbols) -> list[float]:
    """For each text, the share of its words that are in no phrase which another text has."""
    sizes = np.diff(texts.bounds)
    counts = np.maximum(sizes - _PHRASE + 1, 0)
    places, owners = ranges(texts.bounds[:-1], counts), np.repeat(np.arange(len(sizes)), counts)
    phrases = grams_of(texts.values, _PHRASE)[places]
    _, first, group = np.unique(phrases, return_index=True, return_inverse=True)
    shared = places[np.bincount(group, owners != owners[first][group])[group] > 0]
    is_own = np.ones(len(texts.values), bool)
    is_own[(shared[:, None] + np.arange(_PHRASE)).ravel()] = False
    return list((np.add.reduceat(is_own, texts.bounds[:-1], dtype=int) / sizes).tolist())


class _Planner:
    """Plans one eval set, so that one set changes nothing for another."""

    def __init__(self, targets: Targets, members: dict[int, _Pieces], twins: Twins) -> None:
        self._targets, self._members = targets, members
        self._twins, self._keys = twins, twins.keys
        firsts: dict[tuple[Hashable, ...], int] = {}
        for item, pieces in members.items():
            posed = pieces.posed
            key = tuple([self._keys[piece] for piece in (*posed, *pieces.figures)])
            targets.originals.append(firsts.setdefault(key, item) if key else item)
            targets.sizes.append(sum(map(targets.size, posed)))
        # Repeats of one item do not make it a template.
        distinct = [members[item] for item in firsts.values()]
        self._many = max(MOST_HOLDERS, len(distinct) / 10)
        self._count = len(distinct)
        self._holders = Counter(
            key
            for each in distinct
            for key in self._key(
                itertools.chain(each.posed, each.answers, each.turns, *each.others)
            )
        )
        self._sets_of_options = Counter(
            self._key(each.options) for each in distinct if each.options
        )
        asked = [each.question for each in distinct if each.contexts or each.options]
        self._own = self._own_words(itertools.chain(*asked))
        self._has_stems = sum(map(self._is_stock, asked)) > max(len(asked) / 3, MOST_HOLDERS)

    def _own_words(self, pieces: Iterable[int]) -> dict[Hashable, float]:
        # A piece that its symbols tell apart has no words of its own, and needs none.
        by_key = {self._keys[p]: p for p in pieces if not self._twins.is_told_apart(p)}
        distinct = list(by_key.values())
        shares = _own_shares(self._targets.symbols.only(distinct)) if distinct else []
        lengths = (self._targets.lengths[piece] for piece in distinct)
        return {key: s * n for key, s, n in zip(by_key, shares, lengths, strict=True)}

    def _held_by(self, piece: int) -> int:
        return self._holders[self._keys[piece]]

    def _own_length(self, group: Group) -> float:
        return round(sum(self._own.get(self._keys[p], self._targets.lengths[p]) for p in group), 3)

    def _is_stock(self, question: Group) -> bool:
        holders = min(map(self._held_by, question), default=0)
        if self._targets.length(question) > _LONGEST_STEM:
            return holders > MOST_HOLDERS
        return holders > 1 or self._own_length(question) < _OWN_WORDS

    def _is_particular(self, group: Group) -> bool:
        own = [piece for piece in group if self._held_by(piece) <= 1]
        return sum(self._targets.lengths[piece] for piece in own) >= SHORTEST_WORDS

    def plan(self, unsure: set[int]) -> None:
        targets = self._targets
        sharers: dict[Group, list[int]] = defaultdict(list)
        for item, pieces in self._members.items():
            for passage in pieces.passages:
                sharers[passage].append(item)
        for item, pieces in self._members.items():
            question = self._without_template(pieces.question)
            if pieces.contexts or pieces.options or targets.length(question) < SHORTEST_WORDS:
                ways, leads = self._with_more(item, pieces, question)
            else:
                ways, leads = [self._all_of(item, question)], [question]
            if item in unsure:
                doubted = list(filter(self._is_particular, pieces.others))
                ways += [self._all_of(item, group) for group in doubted]
                leads += doubted
            if pieces.turns[1:]:
                turns = [turn for turn in self._own_turns(pieces) if turn not in leads]
                ways += [self._all_of(item, turn) for turn in turns]
                leads += [turn for turn in turns if targets.length(turn) >= SHORTEST_WORDS]
            if pieces.framed and (ways or pieces.figures):
                ways.append(self._all_of(item, pieces.framed))
            # A question that is its item's alone needs no figure to tell it from the others.
            if pieces.figures and (self._count == 1 or self._is_stock(question)):
                ways = [way._replace(figures=pieces.figures) for way in ways]
            if all(way.is_short or way.optional or way.is_part for way in ways):
                targets.too_short.add(item)
            if not ways:
                targets.unchecked.add(item)
            targets.ways += ways
            targets.views += self._views(item, pieces, leads, leads[0] if leads else question)
            for passage in filter(sharers.__contains__, pieces.passages):
                targets.views.append(View(item, passage, question, sharers=sharers.pop(passage)))

    def _own_turns(self, pieces: _Pieces) -> Iterator[Group]:
        """The turns that ask by themselves. A short follow-up would fit any conversation."""
        most = max(1, min(MOST_HOLDERS, self._count // 2))
        for number, piece in enumerate(pieces.turns):
            is_long = self._targets.lengths[piece] >= SHORTEST_WORDS
            is_opening = number == 0 and not self._is_stub((piece,))
            if self._held_by(piece) <= most and (is_long or is_opening):
                yield (piece,)

    def _without_template(self, question: Group) -> Group:
        if not question[1:]:
            return question
        own = tuple(piece for piece in question if self._held_by(piece) <= MOST_HOLDERS)
        return own if self._targets.length(own) >= SHORTEST_WORDS else question

    def _with_more(
        self, item: int, pieces: _Pieces, question: Group
    ) -> tuple[list[Way], list[Group]]:
        """The ways to an item with more than a long question, and the groups that are enough."""
        length = self._targets.length(question)
        contexts = list(filter(self._is_particular, pieces.contexts))
        contexts.sort(key=self._targets.length, reverse=True)
        given = [*contexts, *filter(self._is_particular, [pieces.options])]
        # After a context, a short question may be one that would fit many.
        follows = bool(contexts) and length <= _LONGEST_STEM
        is_stock = self._is_stock(question) or (follows and self._has_stems)
        is_unique = min(map(self._held_by, question), default=0) == 1
        own = 0 if is_stock else self._own_length(question)
        is_generic = is_stock or (follows and own < _OWN_WORDS_AFTER_CONTEXT)
        ways = list(self._by_options(item, pieces))
        if length >= SHORTEST_WORDS and (not is_generic or (is_unique and not given)):
            return [self._all_of(item, question), *ways], [question]

        leads = given if is_stock else []
        ways += [self._all_of(item, group) for group in leads]
        if not self._is_stub(pieces.posed):
            ways.append(self._all_of(item, pieces.posed))
        if question:
            ways += self._with_enough(item, pieces, question, max(own, _OWN_WORDS * is_unique))
        is_stem = is_stock and (contexts or self._has_stems or not is_unique)
        if question != pieces.posed and not (is_stem or self._is_stub(question)):
            ways.append(self._all_of(item, question)._replace(is_part=True))
        return ways, leads

    def _by_options(self, item: int, pieces: _Pieces) -> Iterator[Way]:
        """Short options have no n-grams, and an edit may break all those of a short question."""
        length, options = self._targets.length, pieces.options
        if pieces.contexts or not (options[2:] and 1 < length(pieces.question) < LONG_WORDS):
            return
        anchor = min(options, key=lambda p: (self._held_by(p), -len(self._targets.texts[p])))
        is_rare = self._held_by(anchor) <= _MOST_WAYS_AT_ONE_TEXT
        is_own = self._sets_of_options[self._key(options)] == 1
        if is_rare and is_own and length(pieces.posed) > SHORTEST_WORDS:
            yield Way(item, options, (anchor,), is_part=True, edited=pieces.question)

    def _key(self, group: Iterable[int]) -> frozenset[Hashable]:
        return frozenset(map(self._keys.__getitem__, group))

    def _is_stub(self, group: Group) -> bool:
        if self._targets.length(group) >= SHORTEST_WORDS:
            return False
        text = " ".join(self._targets.texts[piece] for piece in group)
        words = words_of(text)
        if len(words) >= _STUB_WORDS or sum(map(len, words)) >= _STUB_LETTERS:
            return False
        return not words or len(words) + signs.count_signs(text) < _STUB_WORDS

    def _all_of(self, item: int, group: Group) -> Way:
        lengths = self._targets.lengths
        if not group[1:]:
            return Way(item, group, group, is_short=lengths[group[0]] < SHORTEST_WORDS)
        anchor = max(group, key=lambda p: (self._held_by(p) <= _MOST_WAYS_AT_ONE_TEXT, lengths[p]))
        return Way(item, group, (anchor,), is_short=self._targets.length(group) < SHORTEST_WORDS)

    def _with_enough(
        self, item: int, pieces: _Pieces, question: Group, own: float
    ) -> Iterator[Way]:
        """The question with any of the rest, such as only the right option."""
        lengths, words, weights = self._targets.lengths, self._targets.words, {}
        said = b"".join(words[piece] for piece in question)
        rest = itertools.chain(pieces.posed, *pieces.others, pieces.answers if own else ())
        for piece in {words[p]: p for p in rest if words[p] not in said}.values():
            holders = self._held_by(piece)
            is_passage = lengths[piece] >= LONG_WORDS and (own or holders <= self._many)
            weights[piece] = lengths[piece] + 1 if holders <= 1 or is_passage else 1
        # The question alone was not enough, so something must be added.
        lack = max(SHORTEST_WORDS - own, _OWN_WORDS + 1)
        heaviest, left = [], sum(weights.values())
        for piece in sorted(weights, key=weights.__getitem__, reverse=True):
            if left >= lack:
                heaviest.append(piece)
                left -= weights[piece]
        if heaviest:
            [anchor] = self._all_of(item, question).anchors
            is_common = self._held_by(anchor) > _MOST_WAYS_AT_ONE_TEXT
            is_poor = is_common or lengths[anchor] < min(lengths[piece] for piece in heaviest)
            anchors = tuple(heaviest) if is_poor else (anchor,)
            yield Way(item, question, anchors, tuple(weights.items()), lack)

    def _views(
        self, item: int, pieces: _Pieces, leads: list[Group], asking: Group
    ) -> Iterator[View]:
        for group in leads:
            yield View(item, group, group if group[0] in pieces.turns else asking, is_question=True)
        rest = pieces.question[1:], pieces.contexts, pieces.options, pieces.answers, pieces.others
        if leads and not any(rest):
            return
        length, posed = self._targets.length, pieces.posed
        whole = tuple(piece for piece in posed if self._targets.size(piece) >= GRAM)
        if whole and whole not in leads and (length(whole) <= _LONGEST_WHOLE_VIEW or not leads):
            yield View(item, whole, asking, is_question=True)
        apart = [*pieces.contexts, *((piece,) for piece in pieces.question)]
        answers = [(piece,) for piece in (*pieces.options, *pieces.answers)] + [*pieces.others]
        for kind, groups in (("near", apart), ("answer", answers)):
            for group in groups:
                if length(group) >= LONG_WORDS and group not in (*leads, whole):
                    yield View(item, group, asking, kind)
