"""The options of `evalcache leaks`, and the kinds of finding that it reports."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from evalcache.errors import EvalcacheError

# The ways in which an item's text can leak, from the strongest evidence to the weakest. An item is
# reported under the first that fits.
TEXT_KINDS = ("exact", "contained", "near", "paraphrase", "answer")
# The findings that tie an eval item to a training row, in the order in which they are reported.
LEAK_KINDS = ("exact", "contained", "shared_id", "shared_source", "near", "paraphrase", "answer")
KINDS = (*LEAK_KINDS, "tag_skew", "same_family", "duplicate")
DEFAULT_BLOCKING = ("exact", "contained", "shared_id", "shared_source")


class FieldPair(NamedTuple):
    """The names of one field in the training data and in the eval sets."""

    train: str
    eval: str


@dataclasses.dataclass(frozen=True)
class Options:
    """What to check and what to write. Each field is a flag in `docs/reference/leaks.md`."""

    train: Sequence[str]
    evals: Sequence[str]
    train_fields: Sequence[str] = ()
    eval_fields: Sequence[str] = ()
    id_field: FieldPair | None = None
    source_field: FieldPair | None = None
    tag_field: str | None = None
    answer_field: str | None = None
    draws: Sequence[str] = ()
    scores: Sequence[str] = ()
    teachers: Sequence[str] = ()
    judges: Sequence[str] = ()
    paraphrase_model: str | None = None
    fail_on: Sequence[str] = ()
    max_overlap: float = 0
    max_skew: float = 2
    bos: int | None = None
    write_clean: str | None = None
    html: str | None = None
    jobs: int | None = None
    ray: str | None = None
    tokenizer: str | None = None
    trust_tokenizer: bool = False
    exclude: Sequence[str] = ()
    # More eval sets, by name: the records of a run, as `evalcache export` gives them.
    eval_runs: Mapping[str, Iterable[dict[str, Any]]] = dataclasses.field(default_factory=dict)

    @property
    def shared_fields(self) -> dict[str, FieldPair]:
        """The id and source fields that were named, by the kind of finding that each gives."""
        fields = {"shared_id": self.id_field, "shared_source": self.source_field}
        return {kind: name for kind, name in fields.items() if name}

    @property
    def train_labels(self) -> list[str]:
        """The training fields that hold ids, sources and tags, and so are not read as text."""
        return [*(n.train for n in self.shared_fields.values()), *filter(None, [self.tag_field])]

    @property
    def eval_labels(self) -> list[str]:
        """The eval fields that hold ids, sources and tags, and so are not read as text."""
        return [*(n.eval for n in self.shared_fields.values()), *filter(None, [self.tag_field])]

    @property
    def eval_ids(self) -> list[str]:
        """The field by which draws and scores may name an item, if there is one."""
        return [self.id_field.eval] if self.id_field else []

    @property
    def blocking(self) -> list[str]:
        """The kinds of finding that make the command fail, as `--fail-on` chooses them."""
        asked = self._named_kinds() or set(DEFAULT_BLOCKING)
        if unknown := asked - {*KINDS, "all", "none"}:
            raise EvalcacheError(
                f"--fail-on does not know {min(unknown)!r}. Choose from: all, none, "
                + ", ".join(KINDS)
            )
        # A copy is a near match too, and must not pass where one would fail.
        weakest = max((n for n, kind in enumerate(TEXT_KINDS) if kind in asked), default=0)
        asked |= set(KINDS if "all" in asked else TEXT_KINDS[:weakest])
        return [kind for kind in KINDS if kind in asked]

    def _named_kinds(self) -> set[str]:
        """Return the words after `--fail-on`, spelled as in `KINDS`."""
        return {kind.strip().lower().replace("-", "_") for kind in self.fail_on}

    def check(self) -> None:
        """Raise an error if a value is out of range, or an option lacks another that it needs."""
        if not 0 <= self.max_overlap <= 1:
            raise EvalcacheError("--max-overlap takes a share from 0 to 1, such as 0.01 or 1%.")
        if not self.max_skew >= 1:
            raise EvalcacheError("--max-skew takes a ratio of 1 or more.")
        if bool(self.teachers) != bool(self.judges):
            raise EvalcacheError("--teacher and --judge are compared with each other. Give both.")
        needs = {
            "paraphrase": ("--paraphrase", self.paraphrase_model),
            "tag_skew": ("--tag-field", self.tag_field),
            "same_family": ("--teacher and --judge", self.judges),
            "shared_id": ("--id-field", self.id_field),
            "shared_source": ("--source-field", self.source_field),
        }
        asked = [kind for kind in self.blocking if kind in self._named_kinds()]
        for kind in asked:
            if kind in needs and not needs[kind][1]:
                raise EvalcacheError(f"--fail-on {kind} could never fail. Add {needs[kind][0]}.")
