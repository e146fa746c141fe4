"""Runs inside the user's lighteval command, in place of its evaluation."""

from pathlib import Path
from typing import Any

from evalcache.adapters.lighteval.evaluator import Evaluator
from evalcache.hooks.run import Run
from evalcache.legacy import audit, details, migrate, repair, stock
from evalcache.legacy.stock import CacheFile
from evalcache.terminal import tracked


def do_job(pipeline: Any, max_samples: int | None, run: Run, job: dict[str, Any]) -> None:
    """Deal with the files that belong to this Pipeline, and note a result for each."""
    evaluator, root = Evaluator(pipeline, run), Path(job["path"])
    tasks = {
        name: audit.Task(evaluator.prompter, docs, max_samples or None)
        for name, docs in evaluator.docs.items()
    }
    run.note({"surveyed": True})
    action = job["action"]
    found = stock.find_files(root, backups=action == "migrate")

    def of_this_model() -> list[CacheFile]:
        hashes = evaluator.stock_hashes(with_variants=action == "migrate")
        return [file for file in found if file.model_hash in hashes]

    files = of_this_model()
    if found and not files:
        evaluator.load_if_custom()  # Its constructor may edit the config that stock hashes.
        files = of_this_model()
    todays = {name: evaluator.stock_task_hash(name) for name in tasks}

    def is_of_other_config(file: CacheFile) -> bool:
        today = todays.get(file.task)
        return None not in (file.task_hash, today) and file.task_hash != today

    def deal_with(file: CacheFile) -> dict[str, Any]:
        task = tasks.get(file.task)
        if task is None or not evaluator.asks_for(file.task, file.method):
            return {"skipped": "another task"}
        if is_of_other_config(file):
            # Stock lighteval no longer reads it. It may have had other stop words or limits.
            shows_settings = file.method != "GENERATIVE" or evaluator.rows_show_settings
            if action != "migrate" or not (shows_settings or job["trust"]):
                return {"skipped": "another task config"}
        stamp, reading = repair.stamp_of(file.path), audit.read(file, task)
        if action == "audit":
            return audit.report(file, reading, task)
        if action == "repair":
            return repair.plan(file, reading, task, stamp)
        return migrate.migrate_file(file, reading, task, evaluator, run, job["trust"])

    # The first file to answer a doc wins, so the likeliest to be current goes first.
    files.sort(key=lambda file: repair.stamp_of(file.path)[1:], reverse=True)
    files.sort(key=lambda file: (is_of_other_config(file), file.is_backup))
    for file in tracked(files, len(files)):
        run.note({"file": {"path": str(file.path), **deal_with(file)}})

    for path in details.find_files(root) if action == "audit" else ():
        published = details.results_of(path).get("config_general", {}).get("model_name")
        if published in (None, evaluator.config.model_name):
            run.note({"file": details.report(path, lambda _: evaluator.prompter)})
