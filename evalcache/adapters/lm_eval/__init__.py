"""The adapter for lm-evaluation-harness (lm-eval).

`attach` lists what is patched. A model and its requests then pass through these files:

1. `construction` notes the model's arguments and checkpoints in a `state.State`. Where it can, it
   leaves the weights unloaded until the first miss, with the help of `transformers` or `vllm`.
2. `identity` makes the model's identity.
3. `evaluation` looks up the requests of all tasks at once, and sends the misses to the model in
   chunks. `requests` converts requests and responses, `api` tells an API's failures from its
   answers, and `metering` counts tokens.

A model that cannot be identified answers uncached, and `inner_calls` caches what it asks of other
models. `backends` tells lm-eval's model classes apart for all of these.
"""
