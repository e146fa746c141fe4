"""The part of evalcache that runs inside the user's processes, with the standard library alone.

It works in Python 3.9 and later, whatever is installed there.

- `boot/` and `start` load with every Python, and wait for a client or a harness to be imported.
- `sessions` says which `Run` a call belongs to, and `run` sends that run's `messages` to its owner,
  over a `link` if the owner is another process.
- Each `with_*` file is the stub for one client, which puts its requests through `exchange`. That is
  `asking` the owner about each, and notes what a failed call `raised`.
- `with_sockets` holds the rest to a guard and its `allowed_hosts`, and `with_processes` gives every
  child the run's `environment`.
- `computing` tells a model's own calls from the program's. `credentials` masks secrets.
- `fetch` sends the owner's questions to a model's server, and `courier` does so from here if they
  need the client's certificates.
- `stopping` ends a process early, `exits` turns our errors into a sentence, and `stderr` prints.
"""
