"""A two-split task: finish a well-known name with one token."""

from lighteval.metrics.metrics import Metrics
from lighteval.tasks.lighteval_task import LightevalTaskConfig
from lighteval.tasks.requests import Doc


def to_doc(row, task_name):
    return Doc(task_name=task_name, query=row["start"], choices=[row["end"]], gold_index=0)


TASKS_TABLE = [
    LightevalTaskConfig(
        name="names",
        prompt_function=to_doc,
        hf_repo="data",
        hf_subset="default",
        evaluation_splits=["validation", "test"],
        metrics=[Metrics.exact_match],
        generation_size=1,
        stop_sequence=["\n"],
    )
]
