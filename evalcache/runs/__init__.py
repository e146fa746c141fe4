"""Reads recorded runs, to share them, compare them and add up their cost.

A run is recorded when `evalcache run` or a session ends. Its record lists the responses that it
used, and the responses themselves stay in the store.

- `recorded` finds a run by its tag, id, receipt or pack, and `rows` reads the responses it used.
- `packs` writes a run into one zip file, and opens such a file.
- `usage` adds up the tokens and dollars of a store's runs.

`comparison` builds the one `Comparison` that both `evalcache diff` and `evalcache report` show:

1. `answers` loads each run's requests and answers, and `refusals` marks those that were refused.
2. `pairing` finds the answers of different runs that belong to the same request.
3. `score_files` reads the harness's per-sample results, and `scores` groups them by question.

`diff` lists what differs between two of its runs, and `page/` writes it as HTML. They take means
and intervals from `score_statistics`, and readable prompts from `conversations`.
"""
