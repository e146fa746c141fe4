"""These classes group commands and options by job in --help, with any supported typer."""

from collections.abc import Mapping
from typing import Any, get_type_hints

from typer.core import TyperCommand, TyperGroup

COMMANDS = {
    "Run an evaluation": "run explain",
    "Share and compare runs": "runs report diff usage pack",
    "Look inside a store": "ls show export",
    "Look after a store": "verify rm compact merge",
    "Rescue lighteval's own cache": "audit repair migrate",
    "Check training data": "leaks",
}
OPTIONS = {
    "run": {
        "Where answers are kept": "--store --from --checkpoint-every",
        "What may be paid for": "--dry-run --max-misses --max-dollars --replay --off",
        "What counts as the same model": "--model-version --strict --reuse-across --recheck",
        "Calls to an API": "--proxy --no-http",
        "The record of the run": "--tag --report",
    },
    "leaks": {
        "What to compare": "--train --eval --eval-run --store --exclude",
        "Where the text is": "--field --train-field --eval-field --tokenizer --trust-tokenizer "
        "--bos",
        "More checks": "--paraphrase --paraphrase-model --id-field --source-field --answer-field "
        "--tag-field --max-skew --teacher --judge --draw",
        "What fails the check": "--fail-on --max-overlap",
        "After a leak": "--write-clean --scores",
        "Speed": "--jobs --ray",
    },
}


class Commands(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        first_sentences = {
            name: (command.help or "").partition(".")[0] + "."
            for name, command in self.commands.items()
        }
        rows = {name: (name.ljust(7), text) for name, text in first_sentences.items()}
        _write_groups(formatter, COMMANDS, rows, "Other commands")


class Command(TyperCommand):
    """This command behaves the same with every supported typer.

    An old typer sets no upper bound on click, so pip pairs it with a click that it does not know.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        for parameter in self.params:
            if parameter.metavar:
                _fix_metavar(parameter)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        rest = super().parse_args(ctx, args)
        # An old typer marks a missing value with None, which click 8.3 takes for a given value.
        for parameter in self.params:
            if parameter.required and ctx.params.get(parameter.name) is None:
                kind = parameter.param_type_name
                name = parameter.metavar if kind == "argument" else parameter.opts[0]
                ctx.fail(f"Missing {kind} '{name}'.")
        return rest

    def format_options(self, ctx: Any, formatter: Any) -> None:
        rows, arguments = {}, {}
        # A new click erases the help that an old typer gives an argument. The annotation has it.
        hints = get_type_hints(self.callback, include_extras=True)
        for parameter in self.get_params(ctx):
            if parameter.param_type_name == "argument":
                arguments[parameter.metavar] = hints[parameter.name].__metadata__[0].help
            elif row := parameter.get_help_record(ctx):
                # An old typer escapes "[default: 0]" for rich, which does not print this text.
                rows[parameter.opts[0]] = row[0], row[1].replace("\\[", "[")
        for name, text in arguments.items():
            formatter.write_paragraph()
            with formatter.indentation():
                formatter.write_text(f"{name}: {text}")
        groups = OPTIONS.get(self.name or "", {})
        _write_groups(formatter, groups, rows, "Other options" if groups else "Options")

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = (p.metavar or "" for p in self.params if p.param_type_name == "argument")
        return ["[OPTIONS]", *["--"] * (self.name == "run"), *arguments]


def _fix_metavar(parameter: Any) -> None:
    """Let `make_metavar` be called with or without the context that click 8.2 added to it."""
    parameter.make_metavar = lambda *_, **__: parameter.metavar


def _write_groups(
    formatter: Any, groups: Mapping[str, str], rows: dict[str, tuple[str, str]], rest: str
) -> None:
    sections = {title: list(map(rows.pop, names.split())) for title, names in groups.items()}
    for title, members in (sections | {rest: list(rows.values())}).items():
        if members:
            with formatter.section(title):
                formatter.write_dl(members)
