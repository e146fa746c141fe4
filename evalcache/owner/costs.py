"""The `spent` and `saved` of a report, for each model and in total, and their line of summary."""

import datetime
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from evalcache.hooks.messages import Event
from evalcache.owner.spending import Kind, Spending, Tally
from evalcache.terminal import as_dollars, plural

# Each kind of amount, and the count of a report that shows a model to have a part in it.
COUNTED_BY: dict[Kind, str] = {"spent": "stored", "saved": "hits"}


def with_costs(
    report: dict[str, Any], spending: Spending, events: Sequence[Event]
) -> dict[str, Any]:
    """Return the report with `spent` and `saved`, for each model and in total."""
    models = [dict(model) for model in report["models"]]
    by_id = {model["id"]: place for place, model in enumerate(models)}
    by_name = {str(model["name"]): place for place, model in reversed(list(enumerate(models)))}

    def place_of(model_id: str, name: str) -> int | None:
        # A model's first calls are counted before any reply has completed its identity.
        return by_id.get(model_id, by_name.get(name))

    tallies: dict[tuple[int | None, Kind], Tally] = defaultdict(Tally)
    for kind in COUNTED_BY:
        for subject, tally in spending.tallies(kind).items():
            tallies[place_of(*subject), kind] += tally
    seconds: dict[int | None, float] = defaultdict(float)
    for event in (event for event in events if event.get("saved")):
        place = place_of(event["model"]["id"], str(event["model"]["name"]))
        seconds[place] += event["saved"].get("seconds", 0)

    for place, model in enumerate(models):
        has_price = any(tallies[place, kind].priced_calls for kind in COUNTED_BY)
        for kind in COUNTED_BY:
            tally = tallies[place, kind]
            # A miss may have failed at no cost, but a hit with no tokens has saved an unknown sum.
            lacks_tokens = kind == "saved" and model["hits"] and not tally.priced_calls
            is_known = has_price and not (tally.unpriced_calls or lacks_tokens)
            model[kind] = {
                "input_tokens": round(tally.input_tokens),
                "output_tokens": round(tally.output_tokens),
                "dollars": round(tally.dollars, 10) if is_known else None,
            }
        model["saved"]["seconds"] = seconds[place]
    return report | {"models": models} | totals(models)


def totals(models: Sequence[Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    """Add up models. The dollars are unknown if they are for any model that has a part in them."""
    added: dict[str, dict[str, Any]] = {}
    for kind, counted in COUNTED_BY.items():
        amounts = [model[kind] for model in models]
        names = ["input_tokens", "output_tokens", *(["seconds"] if kind == "saved" else [])]
        added[kind] = {name: sum(amount[name] for amount in amounts) for name in names}
        known = known_dollars(models, kind)
        lacks_price = any(
            amount["dollars"] is None and (model[counted] or amount["input_tokens"])
            for model, amount in zip(models, amounts, strict=True)
        )
        added[kind]["dollars"] = None if lacks_price else known
    return added


def known_dollars(models: Sequence[Mapping[str, Any]], kind: Kind) -> float | None:
    known = [model[kind]["dollars"] for model in models if model[kind]["dollars"] is not None]
    return round(sum(known), 10) if known else None


def in_words(report: Mapping[str, Any]) -> str:
    """Say what was spent and saved in one line, which is empty if nothing is known of either."""
    spent, saved = (_tokens_and_dollars(report, kind) for kind in COUNTED_BY)
    if (seconds := report["saved"]["seconds"]) >= 0.05:
        time = f"{seconds:.1f} s" if seconds < 60 else datetime.timedelta(seconds=round(seconds))
        saved = " and ".join(filter(None, [saved, f"{time} of computing"]))
    return "; ".join(filter(None, [spent and f"spent {spent}", saved and f"hits saved {saved}"]))


def _tokens_and_dollars(report: Mapping[str, Any], kind: Kind) -> str:
    amount = report[kind]
    if not (tokens := amount["input_tokens"] + amount["output_tokens"]):
        return ""
    if amount["dollars"] is not None:
        return f"{plural(tokens, 'token')} ({as_dollars(amount['dollars'])})"
    if known := known_dollars(report["models"], kind):
        return f"{plural(tokens, 'token')} (at least {as_dollars(known)})"
    return plural(tokens, "token")
