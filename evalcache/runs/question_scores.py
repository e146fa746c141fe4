"""Gives each question's reply the scores that the harness computed for it."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from evalcache.runs.conversations import as_text
from evalcache.runs.questions import Reply
from evalcache.runs.score_files import Question, Scores, plain_task, plain_text

_WORD = re.compile(r"\w+")


def attach_scores(replies: Sequence[Reply], scores: Scores) -> list[Question]:
    """Set the `metrics` of a run's replies. Return the scored questions that found no reply."""
    by_prompt: dict[str, list[Reply]] = defaultdict(list)
    for reply in replies:
        request = reply.answers[0].request
        # A text that is scored with no context is known by that text.
        prompt = as_text(request["query"]) or next(iter(reply.logprobs), "")
        by_prompt[prompt.strip()].append(reply)

    prompts = {question: _known_prompts(question, scores, by_prompt) for question in scores}
    # A table gives only the question, which is a part of its prompt.
    unknown = [q for q, found in prompts.items() if not (found or scores[q].prompts)]
    prompts |= _prompts_that_hold(unknown, list(by_prompt))

    claims: dict[int, list[Question]] = defaultdict(list)
    for question, found in prompts.items():
        for reply in _of_task(question.task, [each for p in found for each in by_prompt[p]]):
            claims[id(reply)].append(question)
    attached = set()
    for reply in replies:
        metrics = [scores[question].metrics for question in claims[id(reply)]]
        # Where several questions have one prompt and different scores, none can be said to be its.
        if metrics and all(each == metrics[0] for each in metrics):
            reply.metrics = metrics[0]
            attached.update(claims[id(reply)])
    return [question for question in scores if question not in attached]


def _known_prompts(
    question: Question, scores: Scores, by_prompt: dict[str, list[Reply]]
) -> list[str]:
    texts = map(str.strip, scores[question].prompts or question.texts)
    return [text for text in dict.fromkeys(texts) if text in by_prompt]


def _of_task(task: str, replies: list[Reply]) -> list[Reply]:
    """Choose among tasks that share a prompt. A score file need not be named after its task."""
    if len({reply.answers[0].task for reply in replies}) < 2:
        return replies
    return [reply for reply in replies if plain_task(reply.answers[0].task) == plain_task(task)]


def _prompts_that_hold(
    questions: Sequence[Question], prompts: Sequence[str]
) -> dict[Question, list[str]]:
    """Find the one prompt that holds each question. Its rarest word says where to look."""
    if not questions:
        return {}
    holders = defaultdict(list)
    plain = {prompt: plain_text(prompt) for prompt in prompts}
    for prompt, text in plain.items():
        for word in set(_WORD.findall(text)):
            holders[word].append(prompt)
    counts = Counter({word: len(found) for word, found in holders.items()})
    matches = {}
    for question in questions:
        rarest = min(_WORD.findall(" ".join(question.texts)), key=counts.__getitem__, default="")
        found = [
            p for p in holders.get(rarest, ()) if all(text in plain[p] for text in question.texts)
        ]
        if len(found) == 1:
            matches[question] = found
    return matches
