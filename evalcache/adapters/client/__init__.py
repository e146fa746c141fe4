"""The side of the cache that runs beside the model, shared by the adapters and the Python API.

Nothing here opens a store. It sends messages to the run's owner, the one process that does.

- `plan` looks up a list of requests and stores the new answers. `single` does so for one request.
- `chunks` cuts a plan's misses into calls to the model.
- `responses` encodes answers for the store, and `recheck` compares stored answers with new ones.
- `served` adds what is known of an API's server to a model's identity.
- `meter` counts tokens, and checks the budget.
- `ranks` and `shards` keep the processes of a distributed evaluation in step.
- `randomness` gives a resumed run new samples.
"""
