"""Gives each reply the scores that the harness computed for it.

A score file holds no cache keys, so a score finds its reply by the text of the prompt.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

from evalcache.runs.conversations import as_text
from evalcache.runs.page.questions import Reply
from evalcache.runs.score_files import normalise_task
from evalcache.runs.scores import QuestionId, Scores, normalise_text

_WORD = re.compile(r"\w+")


def attach_scores(replies: Sequence[Reply], scores: Scores) -> list[QuestionId]:
    """Set the `metrics` of one run's replies. Return the scored questions that found no reply."""
    by_prompt: dict[str, list[Reply]] = defaultdict(list)
    for reply in replies:
        by_prompt[_prompt_of(reply)].append(reply)

    questions_by_reply: dict[int, list[QuestionId]] = defaultdict(list)
    for question, prompts in _find_prompts(scores, by_prompt.keys()).items():
        candidates = [reply for prompt in prompts for reply in by_prompt[prompt]]
        for reply in _narrow_to_task(candidates, question.task):
            questions_by_reply[id(reply)].append(question)

    attached = set()
    for reply in replies:
        questions = questions_by_reply[id(reply)]
        metrics = [scores[question].metrics for question in questions]
        # If several questions have this prompt and their scores differ, the reply's is not known.
        if metrics and all(each == metrics[0] for each in metrics):
            reply.metrics = metrics[0]
            attached.update(questions)
    return [question for question in scores if question not in attached]


def _prompt_of(reply: Reply) -> str:
    # A text that is scored with no context is known by that text.
    prompt = as_text(reply.answers[0].request["query"]) or next(iter(reply.logprobs), "")
    return prompt.strip()


def _find_prompts(scores: Scores, prompts: Collection[str]) -> dict[QuestionId, list[str]]:
    """Return, for each scored question, those of a run's `prompts` that asked it."""
    found = {}
    for question, scored in scores.items():
        texts = dict.fromkeys(map(str.strip, scored.prompts or question.texts))
        found[question] = [text for text in texts if text in prompts]
    # A table gives only the question, which is a part of its prompt.
    from_tables = [each for each in scores if not found[each] and not scores[each].prompts]
    if from_tables:
        found |= _find_enclosing_prompts(from_tables, prompts)
    return found


def _find_enclosing_prompts(
    questions: Sequence[QuestionId], prompts: Collection[str]
) -> dict[QuestionId, list[str]]:
    """Find the prompt that contains each question. A question that is in several gets none."""
    normalised = {prompt: normalise_text(prompt) for prompt in prompts}
    prompts_with_word = defaultdict(list)
    for prompt, text in normalised.items():
        for word in set(_WORD.findall(text)):
            prompts_with_word[word].append(prompt)
    counts = Counter({word: len(found) for word, found in prompts_with_word.items()})
    matches = {}
    for question in questions:
        # Searching every prompt for every question would take quadratic time.
        rarest = min(_WORD.findall(" ".join(question.texts)), key=counts.__getitem__, default="")
        found = [
            prompt
            for prompt in prompts_with_word.get(rarest, ())
            if all(text in normalised[prompt] for text in question.texts)
        ]
        if len(found) == 1:
            matches[question] = found
    return matches


def _narrow_to_task(replies: list[Reply], task: str) -> list[Reply]:
    """Keep the replies of one task, if several tasks share their prompt.

    Otherwise keep all, since a score file need not be named after its task.
    """
    if len({reply.task for reply in replies}) < 2:
        return replies
    return [reply for reply in replies if normalise_task(reply.task) == normalise_task(task)]
