"""Notes where a harness wrote its per-sample results, so that `report` and `diff` find them."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from evalcache.hooks.sessions import current


def note(files: Iterable[Any]) -> None:
    """Record these result files in the current run, if they are on this machine.

    A URL is left out, as it may hold a credential.
    """
    paths = (Path(os.fspath(file).removeprefix("file://")) for file in files)
    found = [str(path.absolute()) for path in paths if path.is_file()]
    run = current()
    if run and found:
        run.note({"score_files": found})


def around_lm_eval(real: Any, tracker: Any, args: Any, kwargs: Any) -> Any:
    """Wrap lm-eval's `EvaluationTracker.save_results_samples`, and note the file that it writes."""
    result = real(*args, **kwargs)
    if tracker.output_path and (date := getattr(tracker, "date_id", None)):
        given, model = Path(tracker.output_path), tracker.general_config_tracker
        name = f"samples_{args[0] if args else kwargs['task_name']}_{date}.jsonl"
        folders = given / str(model.model_name_sanitized), given.parent
        note(folder / name for folder in folders)
    return result


def around_lighteval(real: Any, tracker: Any, args: Any, kwargs: Any) -> Any:
    """Wrap lighteval's `EvaluationTracker.save_details`, and note the files that it writes."""
    result = real(*args, **kwargs)
    if find_folder := getattr(tracker, "_get_details_sub_folder", None):
        folder = Path(find_folder(args[0] if args else kwargs["date_id"]))
        note(sorted(folder.rglob("*.parquet")))
    return result
