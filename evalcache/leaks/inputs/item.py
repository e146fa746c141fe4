"""The form that every eval item takes, whatever the layout of its file."""

import dataclasses
import itertools
from collections.abc import Sequence


@dataclasses.dataclass(frozen=True, slots=True)
class Item:
    """The texts of one eval question, by their role.

    In `contexts`, `others` and `passages`, each inner sequence has the texts of one field or
    passage.
    """

    question: Sequence[str] = ()
    contexts: Sequence[Sequence[str]] = ()
    options: Sequence[str] = ()
    answers: Sequence[str] = ()
    # The texts with no known role. If `question_is_guessed`, one of them may be the real question.
    others: Sequence[Sequence[str]] = ()
    question_is_guessed: bool = False
    # The question with the instructions that the whole set has around it.
    with_instructions: str = ""
    # What the user says in a conversation, in order.
    turns: Sequence[str] = ()
    # The passages that it shares with other items of its set.
    passages: Sequence[Sequence[str]] = ()

    @property
    def prompt(self) -> list[str]:
        """All that the model is shown: the contexts, the question and the options."""
        return [*itertools.chain(*self.contexts), *self.question, *self.options]
