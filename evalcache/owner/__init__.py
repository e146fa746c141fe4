"""The owner of a run: the one process that holds its store, draws, budget and report.

- `owner` knows the open runs, and `membership` which of them a process belongs to. `server` lets
  other processes reach it, and `dispatch` gives each message to the function that answers it.
- `state` is all that one run keeps. Its `ledger` holds the counts, and `draws` numbers samples.
- `lookup` is the one path between requests and stores. It reads through `cache`, which may be
  `borrowing` from another model, and writes through `writer`. `failures` counts and replays the
  calls that got no answer.
- `reasons` explains the misses, with `questions`, `differences`, `volatile` and `excerpts`.
- `served` adds the evidence about a server to its model's identity, with a `watch` on each. That
  resolves `aliases`, and keeps its notes through `fingerprints`.
- `http/` keys the calls of every HTTP client, and holds the proxy.
- `guard` decides about the calls that cannot be cached, and `guard_proxy` brings it those of native
  code. `spending` counts tokens at their `prices`.
- `ending` makes the `report` with its `costs`, the `receipt` and the `record`.

`evalcache run` starts its command before it loads pyarrow, so `owner`, `server` and `state` import
the rest late.
"""
