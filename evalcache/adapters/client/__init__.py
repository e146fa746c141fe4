"""What the adapters and the Python API share, in the process that asks a model.

A `plan` takes a list of requests to the run's owner and back, and a `single` takes one. `chunks`
cuts a plan's misses into calls, `ranks` and `shards` keep several processes in step, and
`randomness` gives a resumed run new samples. Nothing here opens a store.
"""
