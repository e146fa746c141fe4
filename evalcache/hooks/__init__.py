"""The part of evalcache that runs inside the user's processes, with the standard library alone.

It works in Python 3.9 and later, whatever is installed there.

- `boot/` and `start` load with every Python, and wait for a client or a harness to be imported.
- `sessions` says which `Run` a call belongs to, and `run` sends that run's `messages` to its owner,
  over a `link` if the owner is another process.
- `with_httpx`, `with_requests`, `with_aiohttp` and `with_urllib` put each POST through `exchange`,
  which is `asking` the owner about it.
- `computing` tells a model's own calls from the program's, and `stopping` ends a process early.
- `fetch` sends the owner's questions to a model's server, and `courier` does so from here if they
  need the client's certificates.
"""
