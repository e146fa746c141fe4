"""Fits the paraphrase classifier on public data, and measures it on held-out items."""

import json
import os
import random
import sys

import numpy as np
from sklearn.linear_model import LogisticRegression

from evalcache.cli.leaks import DEFAULT_MODEL
from evalcache.leaks.paraphrase import neighbours
from evalcache.leaks.paraphrase.classifier import THRESHOLD, WEIGHTS, candidate_pairs
from tests.support.commands import ROOT

DATA = ROOT.parent / "shared/data/paraphrase"
FOLDS = 5
# Margins grow as the sets shrink, so the fit also sees the items in this many small parts.
PARTS = (8, 64)


def read(name):
    return [json.loads(line) for line in (DATA / name).read_bytes().splitlines()]


def with_cache(embed):
    known = {}

    def cached(texts):
        if new := [text for text in dict.fromkeys(texts) if text not in known]:
            known.update(zip(new, embed(new), strict=True))
        return np.stack([known[text] for text in texts])

    return cached


def find_pairs(evals, items, train, embed):
    queries = neighbours.queries_for([row["text"] for row in evals], items)
    found, size = neighbours.NearestPassages(queries, embed), neighbours.window_size(queries)
    found.read(
        neighbours.Passage(text, (row["id"], 0))
        for row in train
        for text in neighbours.windows(row["text"], size)
    )
    return list(candidate_pairs(queries, found.vectors, found.nearest))


def in_parts(evals, train, truth, count, embed):
    """Yield the pairs found when the data is split into `count` parts.

    Each part has its share of the items and of the unrelated rows, and its items' rewordings.
    """
    order = random.Random(count).sample(range(len(evals)), len(evals))
    by_id = {row["id"]: row for row in train}
    unrelated = [row for row in train if row["id"] not in set(truth.values())]
    for part in range(count):
        items = order[part::count]
        own = [by_id[truth[evals[item]["id"]]] for item in items if evals[item]["id"] in truth]
        yield from find_pairs(evals, items, own + unrelated[part::count], embed)


def fit(pairs, is_true):
    """Fit the regression, and return its weights by the name of their feature."""
    table = np.array([list(pair.features.values())[1:] for pair in pairs])
    model = LogisticRegression(C=30, max_iter=5000).fit(table, list(map(is_true, pairs)))
    values = [*model.intercept_, *model.coef_[0]]
    return {name: round(float(v), 2) for name, v in zip(pairs[0].features, values, strict=True)}


def run():
    if not DATA.exists():
        print("The paraphrase data is not beside this checkout.", file=sys.stderr)
        return
    evals, train = read("eval.jsonl"), read("train.jsonl")
    truth = json.loads((DATA / "truth.json").read_text())["leaked"]
    leaked = {item for item, row in enumerate(evals) if row["id"] in truth}
    embed = with_cache(neighbours.load_model(os.environ.get("MODEL", DEFAULT_MODEL)))
    whole = find_pairs(evals, range(len(evals)), train, embed)
    small = [list(in_parts(evals, train, truth, count, embed)) for count in PARTS]
    everything = whole + [pair for part in small for pair in part]

    def is_true(pair):
        return truth.get(evals[pair.item]["id"]) == pair.passage.place[0]

    def row(name, pairs, weights_for):
        flagged = {p.item for p in pairs if p.likelihood(weights_for(p.item)) > THRESHOLD}
        precision, recall = (len(flagged & leaked) / len(each) for each in (flagged, leaked))
        score = 2 * precision * recall / (precision + recall)
        result = f"F1 {score:.3f}: precision {precision:.3f}, recall {recall:.3f}"
        return (
            f"Paraphrases, {name}",
            result,
            "F1 0.92 at 0.95",
            score >= 0.92 and precision >= 0.95,
        )

    def held_out(fold_of):
        folds = {fold_of(item) for item in range(len(evals))}
        fits = {f: fit([p for p in everything if fold_of(p.item) != f], is_true) for f in folds}
        return lambda item: fits[fold_of(item)]

    by_item = held_out(lambda item: item % FOLDS)
    yield row("held-out items", whole, by_item)
    yield row("held-out subject", whole, held_out(lambda item: evals[item]["domain"]))
    for count, pairs in zip(PARTS, small, strict=True):
        yield row(f"held-out items, sets of 1/{count} the size", pairs, by_item)
    print(f"Fitted on all: {fit(everything, is_true)}", file=sys.stderr)
    yield row("the shipped weights on their own data", whole, lambda item: WEIGHTS)
