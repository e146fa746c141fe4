"""The work of `audit`, `repair` and `migrate`, from finding the files to the results."""

import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from evalcache.adapters.lighteval.evidence import prompter_from_config
from evalcache.config import store_location
from evalcache.errors import EvalcacheError
from evalcache.hooks.messages import Events
from evalcache.hooks.run import Run
from evalcache.hooks.sessions import entered
from evalcache.legacy import audit as auditing
from evalcache.legacy import details, repair, stock
from evalcache.legacy.migrate import outcome
from evalcache.owner.owner import of_this_process
from evalcache.store.layout import open_store
from evalcache.store.segment import UNPARSED
from evalcache.terminal import tracked

# Runs the user's lighteval command, and returns its exit status.
Command = Callable[[], int]
# The result for each file, by its path.
Results = dict[str, dict[str, Any]]

_OTHER_MODEL = "another model config"
_NO_MATCH = (
    "Stock lighteval reads none of these files for that command. Give the model's arguments "
    "and the task's config exactly as they were then."
)


def audit(root: Path, command: Command | None) -> dict[str, Any]:
    """Check the cache files and details files under `root`. Return the `findings` and `files`.

    With a `command`, each row is also checked against that command's docs.
    """
    caches, details_files = stock.find_files(root), details.find_files(root)
    _require_files(root, caches or details_files)
    judged = _run_in_command(command, "audit", root) if command else {}
    files: list[dict[str, Any]] = []
    for file in tracked(caches, len(caches)):
        result = judged.get(str(file.path), {"skipped": _OTHER_MODEL if command else None})
        if "skipped" in result:
            result = auditing.report(file, auditing.read(file, None), None) | result
        files.append({"skipped": None} | result)
    for path in tracked(details_files, len(details_files)):
        result = judged.get(str(path)) or details.report(path, prompter_from_config)
        files.append({"skipped": None} | result)

    checked = [file for file in files if not file["skipped"]]
    findings = [{"path": f["path"], **finding} for f in checked for finding in f["findings"]]
    if not checked:
        findings.append({"path": str(root), "kind": "no_match", "count": 1, "detail": _NO_MATCH})
    return {"findings": findings, "files": files}


def plan_repair(root: Path, command: Command | None) -> list[dict[str, Any]]:
    """Return a step for each cache file under `root`, as `repair.plan` makes it.

    With a `command`, only that command's files are planned for.
    """
    files = stock.find_files(root)
    _require_files(root, files or stock.find_files(root, backups=True))
    if command and files:
        steps = [
            step
            for step in _run_in_command(command, "repair", root).values()
            if "skipped" not in step
        ]
        # After a repair, all that belonged to the command may lie in backups.
        if not (steps or any(file.is_backup for file in stock.find_files(root, backups=True))):
            raise EvalcacheError(_NO_MATCH)
        return steps
    steps = []
    for file in tracked(files, len(files)):
        stamp = repair.stamp_of(file.path)
        steps.append(repair.plan(file, auditing.read(file, None), None, stamp))
    return steps


def plan_undo(root: Path) -> list[dict[str, Any]]:
    """Return a "restore" step for each file under `root` that has a backup."""
    names = (str(file.path) for file in stock.find_files(root, backups=True))
    originals = {name.rpartition(stock.BACKUP)[0] for name in names} - {""}
    return [{"path": path, "action": "restore"} for path in sorted(originals)]


def carry_out(steps: list[dict[str, Any]]) -> None:
    """Carry out the steps of a repair or an undo. A step that fails gets an `error`."""
    for step in steps:
        try:
            if step["action"] == "restore":
                step["kept_as"] = repair.undo(Path(step["path"]))
            else:
                repair.carry_out(step)
        except (EvalcacheError, *UNPARSED) as error:
            step["error"] = getattr(error, "strerror", None) or str(error)


def migrate(
    root: Path, command: Command, store: str | None, trust: bool, model_version: str | None
) -> dict[str, Any]:
    """Import the proved rows under `root` into a store, and return the counts.

    With `trust`, no row is computed again as a check, and sampled rows are imported too.
    """
    sources, location = stock.find_files(root, backups=True), store_location(store)
    _require_files(root, sources)
    open_store(location)
    migrated = _run_in_command(command, "migrate", root, location, trust, model_version)
    files = []
    for file in sources:
        result = migrated.get(str(file.path), {"skipped": _OTHER_MODEL})
        if "skipped" in result:
            reading = auditing.read(file, None)
            left = Counter({result["skipped"]: len(reading.ids)})
            result = outcome(file, reading, left) | {"refusal": None}
        files.append(result)
    return {
        "store": location,
        "imported": sum(file["imported"] for file in files),
        "already_stored": sum(file["already_stored"] for file in files),
        "left": dict(sum((Counter(file["left"]) for file in files), Counter[str]())),
        "files": files,
    }


def _require_files(root: Path, found: list[Any]) -> None:
    if not found:
        raise EvalcacheError(f"There are no lighteval cache files in {root}.")


def _run_in_command(
    command: Command,
    action: str,
    root: Path,
    store: str | None = None,
    trust: bool = False,
    model_version: str | None = None,
) -> Results:
    """Run the user's command, and have it do `action` in place of its evaluation."""
    job = {
        "function": "evalcache.legacy.in_command:do_job",
        "action": action,
        "path": str(root),
        "trust": trust,
    }
    with tempfile.TemporaryDirectory(prefix="evalcache-") as folder:
        owner = of_this_process()
        options = Run(
            store or folder, model_version=model_version, command_line=True, replacement_job=job
        )
        run = owner.open(options)
        owner.start_serving()
        try:
            with entered(run):
                status = command()
        finally:
            owner.state(run.id).flush(probes_again=True, is_last=True)
            events = run.ask(Events(""))
            owner.forget(run.id)
    if status or not any("surveyed" in event for event in events):
        how = f"failed with status {status}" if status else "built no lighteval Pipeline"
        raise EvalcacheError(f"The command after -- {how}, so its docs are not known.")
    results: Results = {}
    for result in (event["file"] for event in events if "file" in event):
        # A script may run several commands, of which one owns the file.
        if "skipped" not in result or result["path"] not in results:
            results[result["path"]] = result
    return results
