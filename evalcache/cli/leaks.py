"""The arguments of `evalcache leaks`, which searches training data for eval items."""

from typing import Annotated, Any

import typer

from evalcache.cli import options, output
from evalcache.cli.help import Command
from evalcache.errors import EvalcacheError
from evalcache.leaks.options import FieldPair, Options

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_TAKE_SEVERAL = (
    "--train", "--eval", "--eval-run", "--exclude", "--draw", "--scores", "--teacher", "--judge",
    "--fail-on",
)  # fmt: skip


class SeveralValues(Command):
    """A command whose list options take every word up to the next option.

    The shell expands `--train data/*` to many words, but typer takes one value per option. So the
    option is repeated before each further word. A word after `--paraphrase` names the model.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        expanded: list[str] = []
        option, has_value = "", False
        for word in args:
            if word.startswith("-"):
                option, equals, _ = word.partition("=")
                has_value = bool(equals)
                expanded.append(word)
                continue
            if option == "--paraphrase":
                expanded.append("--paraphrase-model")
            if has_value and option in _TAKE_SEVERAL:
                expanded.append(option)
            expanded.append(word)
            has_value = True
        return super().parse_args(ctx, expanded)


def _option(name: str, metavar: str, text: str) -> Any:
    return typer.Option(name, metavar=metavar, help=text)


Several = list[str] | None
Name = str | None


def leaks(
    train: Annotated[
        list[str],
        _option("--train", "PATH...", "The training data: files, folders, globs or s3://."),
    ],
    evals: Annotated[
        Several, _option("--eval", "PATH...", "The eval sets. Each is reported by itself.")
    ] = None,
    eval_run: Annotated[
        Several,
        _option("--eval-run", "RUN...", "Take the questions of a recorded run as an eval set."),
    ] = None,
    store: options.Store = None,
    exclude: Annotated[
        Several, _option("--exclude", "GLOB...", "Files to leave unchecked.")
    ] = None,
    field: Annotated[
        Name, _option("--field", "A,B", "The fields with the text, on both sides.")
    ] = None,
    train_field: Annotated[
        Name, _option("--train-field", "A,B", "Those of the training data.")
    ] = None,
    eval_field: Annotated[Name, _option("--eval-field", "A,B", "Those of the eval sets.")] = None,
    id_field: Annotated[Name, _option("--id-field", "NAME", "Block on a shared id.")] = None,
    train_id_field: Annotated[
        Name, _option("--train-id-field", "NAME", "Its name in the training data.")
    ] = None,
    eval_id_field: Annotated[
        Name, _option("--eval-id-field", "NAME", "Its name in the eval sets.")
    ] = None,
    source_field: Annotated[
        Name, _option("--source-field", "NAME", "Block on a shared source document.")
    ] = None,
    train_source_field: Annotated[
        Name, _option("--train-source-field", "NAME", "Its name in the training data.")
    ] = None,
    eval_source_field: Annotated[
        Name, _option("--eval-source-field", "NAME", "Its name in the eval sets.")
    ] = None,
    tag_field: Annotated[
        Name, _option("--tag-field", "NAME", "Compare how common each tag is on the two sides.")
    ] = None,
    max_skew: Annotated[
        float,
        _option("--max-skew", "RATIO", "Flag a tag that is this much more common on one side."),
    ] = 2,
    answer_field: Annotated[
        Name, _option("--answer-field", "NAME", "Compare the answers of duplicates.")
    ] = None,
    paraphrase: Annotated[
        bool, typer.Option("--paraphrase", help="Look for rewordings too. Slow.")
    ] = False,
    paraphrase_model: Annotated[
        Name, _option("--paraphrase-model", "MODEL", "The embedding model: a Hub name or a folder.")
    ] = None,
    teacher: Annotated[
        Several, _option("--teacher", "MODEL...", "The models that wrote the training data.")
    ] = None,
    judge: Annotated[
        Several, _option("--judge", "MODEL...", "The models that grade the answers.")
    ] = None,
    draw: Annotated[
        Several, _option("--draw", "FILE...", "Lists of ids drawn from an eval set.")
    ] = None,
    scores: Annotated[
        Several,
        _option("--scores", "FILE...", "Score a run's results apart on clean and leaked items."),
    ] = None,
    write_clean: Annotated[
        Name, _option("--write-clean", "PATH", "A folder or file for the rows without leaks.")
    ] = None,
    html: Annotated[Name, _option("--html", "FILE", "Write every finding to a page.")] = None,
    fail_on: Annotated[
        Several, _option("--fail-on", "KIND...", "The kinds that block, or all, or none.")
    ] = None,
    max_overlap: Annotated[
        str, _option("--max-overlap", "SHARE", "Let this share of items leak: 0.01 or 1%.")
    ] = "0",
    tokenizer: Annotated[
        Name, _option("--tokenizer", "NAME", "Read tokens as text: a Hub name or a folder.")
    ] = None,
    trust_tokenizer: Annotated[
        bool, typer.Option("--trust-tokenizer", help="Use it even if it seems to be the wrong one.")
    ] = False,
    bos: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=0, max=2**31 - 1, help="The token between the documents of a shard."
        ),
    ] = None,
    jobs: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Processes. Default: all cores.")
    ] = None,
    ray: Annotated[Name, _option("--ray", "ADDRESS", "Scan on a Ray cluster.")] = None,
    as_json: options.Json = False,
) -> None:
    """Look for eval items in training data.

    Example: evalcache leaks --train data/ --eval gsm8k.jsonl
    """
    from evalcache.cli.leaks_report import print_report
    from evalcache.leaks.gate import check

    if not (evals or eval_run):
        raise EvalcacheError("Name the eval set with --eval PATH or --eval-run RUN.")
    report = check(
        Options(
            train,
            evals or (),
            train_fields=_split_commas(train_field or field),
            eval_fields=_split_commas(eval_field or field),
            id_field=_field_pair("id", train_id_field or id_field, eval_id_field or id_field),
            source_field=_field_pair(
                "source", train_source_field or source_field, eval_source_field or source_field
            ),
            tag_field=tag_field,
            answer_field=answer_field,
            draws=draw or (),
            scores=scores or (),
            teachers=teacher or (),
            judges=judge or (),
            paraphrase_model=paraphrase_model or (DEFAULT_MODEL if paraphrase else None),
            fail_on=_split_commas(",".join(fail_on or ())),
            max_overlap=_parse_share(max_overlap),
            max_skew=max_skew,
            bos=bos,
            write_clean=write_clean,
            html=html,
            jobs=jobs,
            ray=ray,
            tokenizer=tokenizer,
            trust_tokenizer=trust_tokenizer,
            exclude=exclude or (),
            eval_runs={f"run {name}": _requests_of_run(store, name) for name in eval_run or ()},
        )
    )
    if as_json:
        output.print_json(report)
    else:
        print_report(report)
    raise typer.Exit(0 if report["passed"] else 1)


def _requests_of_run(store: str | None, name: str) -> list[dict[str, Any]]:
    """Return the requests of a recorded run, without its responses."""
    from evalcache.runs import recorded
    from evalcache.store.records import records

    with recorded.opened(store, name) as run:
        return [row | {"response": None} for row in records(run.placed_rows())]


def _field_pair(what: str, train: str | None, evals: str | None) -> FieldPair | None:
    """Pair a field's name in the training data with its name in the eval sets."""
    if train and evals:
        return FieldPair(train, evals)
    if train or evals:
        missing = "eval" if train else "train"
        raise EvalcacheError(
            f"The {what} field is named for one side only. Add: --{missing}-{what}-field NAME"
        )
    return None


def _split_commas(text: str | None) -> list[str]:
    return [name.strip() for name in (text or "").split(",") if name.strip()]


def _parse_share(text: str) -> float:
    try:
        return float(text[:-1] + "e-2" if text.endswith("%") else text)
    except ValueError:
        raise EvalcacheError("--max-overlap takes a share, such as 0.01 or 1%.") from None
