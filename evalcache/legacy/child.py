"""Runs inside the user's lighteval command, in place of its evaluation."""

from collections import Counter
from pathlib import Path
from typing import Any

from evalcache.adapters.lighteval.evaluator import Evaluator
from evalcache.engine import journal
from evalcache.engine.chunks import tracked
from evalcache.engine.settings import Settings
from evalcache.legacy import audit, details, migrate, repair, stock
from evalcache.store import layout


def run(pipeline: Any, max_samples: int | None, settings: Settings, job: dict[str, Any]) -> None:
    """Deal with the files that belong to this Pipeline, and note a result for each."""
    evaluator, root = Evaluator(pipeline, settings), Path(job["path"])
    tasks = {
        name: audit.Task(evaluator.prompter, docs, max_samples or None)
        for name, docs in evaluator.docs.items()
    }
    journal.note(settings, {"surveyed": True})
    action, hashes = job["action"], evaluator.stock_hashes()
    files = [
        file
        for file in stock.find_files(root, backups=action == "migrate")
        if file.model_hash in hashes
    ]
    for file in tracked(files, len(files)):
        task = tasks.get(file.task)
        if task is None or not evaluator.asks_for(file.task, file.method):
            result = {"path": str(file.path), "skipped": "another task"}
        else:
            stamp, reading = repair.stamp_of(file.path), audit.read(file, task)
            if action == "audit":
                result = audit.report(file, reading, task)
            elif action == "repair":
                result = repair.plan(file, reading, task, stamp)
            elif reading.error:
                result = migrate.outcome(file, reading, Counter())
            else:
                store = layout.open_store(settings.store)
                with layout.in_use(store):
                    result = migrate.migrate_file(
                        file, reading, task, evaluator, store, job["trust"]
                    )
        journal.note(settings, {"file": result})

    for path in details.find_files(root) if action == "audit" else ():
        published = details.results_of(path).get("config_general", {}).get("model_name")
        if published in (None, evaluator.config.model_name):
            journal.note(settings, {"file": details.report(path, lambda _: evaluator.prompter)})
