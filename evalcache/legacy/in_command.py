"""The part of `audit`, `repair` and `migrate` that runs inside the user's lighteval command.

The lighteval adapter calls `do_job` once the command has built its Pipeline, and then ends the
command. The results go back to `jobs.py` as events of the run.
"""

from pathlib import Path
from typing import Any

from evalcache.adapters.lighteval.pipeline_view import PipelineView
from evalcache.hooks.run import Run
from evalcache.legacy import audit, details, migrate, repair, stock
from evalcache.legacy.stock import CacheFile
from evalcache.terminal import tracked


def do_job(pipeline: Any, max_samples: int | None, run: Run, job: dict[str, Any]) -> None:
    """Do a job on the files that belong to this Pipeline, and note a result for each.

    `job` has the `action`, the `path` to search, and for a migration whether to `trust` the model.
    """
    view, root = PipelineView(pipeline, run), Path(job["path"])
    tasks = {
        name: audit.Task(view.prompter, docs, max_samples or None)
        for name, docs in view.docs.items()
    }
    run.note({"surveyed": True})
    action = job["action"]
    files = _files_of_model(view, root, is_migration=action == "migrate")
    task_hashes = {name: view.stock_task_hash(name) for name in tasks}

    def is_of_other_config(file: CacheFile) -> bool:
        current = task_hashes.get(file.task)
        return None not in (file.task_hash, current) and file.task_hash != current

    def result_for(file: CacheFile) -> dict[str, Any]:
        task = tasks.get(file.task)
        if task is None or not view.asks_for(file.task, file.method):
            return {"skipped": "another task"}
        if is_of_other_config(file):
            # Stock lighteval no longer reads it. It may have had other stop words or limits.
            shows_settings = file.method != "GENERATIVE" or view.rows_show_settings
            if action != "migrate" or not (shows_settings or job["trust"]):
                return {"skipped": "another task config"}
        stamp, reading = repair.stamp_of(file.path), audit.read(file, task)
        if action == "audit":
            return audit.report(file, reading, task)
        if action == "repair":
            return repair.plan(file, reading, task, stamp)
        return migrate.migrate_file(file, reading, task, view, run, job["trust"])

    # The first file to answer a doc wins. So today's task config goes first, backups go after the
    # files that are in use, and otherwise the newest file goes first.
    files.sort(key=lambda file: repair.stamp_of(file.path)[1:], reverse=True)
    files.sort(key=lambda file: (is_of_other_config(file), file.is_backup))
    for file in tracked(files, len(files)):
        run.note({"file": {"path": str(file.path), **result_for(file)}})
    if action == "audit":
        _audit_details(view, root, run)


def _files_of_model(view: PipelineView, root: Path, *, is_migration: bool) -> list[CacheFile]:
    """Return this model's cache files. A migration also takes backups and equivalent configs."""
    found = stock.find_files(root, backups=is_migration)

    def matching() -> list[CacheFile]:
        hashes = view.stock_hashes(with_variants=is_migration)
        return [file for file in found if file.model_hash in hashes]

    files = matching()
    if found and not files:
        view.load_if_custom()  # Its constructor may edit the config that stock lighteval hashes.
        files = matching()
    return files


def _audit_details(view: PipelineView, root: Path, run: Run) -> None:
    """Note a report on each details file, unless its results name another model."""
    for path in details.find_files(root):
        model_name = details.results_of(path).get("config_general", {}).get("model_name")
        if model_name in (None, view.config.model_name):
            run.note({"file": details.report(path, lambda _: view.prompter)})
