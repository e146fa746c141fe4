"""The adapter for lighteval 0.12.2 and 0.13.0.

`attach` lists what is patched. A model and its requests then pass through these files:

1. `construction` notes the model's config and checkpoints in a `state.State`. Where it can, it
   leaves the weights unloaded until the first miss.
2. `interception` hooks the model's attributes. It redirects the request methods, and notices when
   other code uses the model.
3. `identity` makes the model's identity. `introspection` reads for it what is only in memory.
4. `evaluation` looks up all of a Pipeline's requests before any inference.
5. `call` answers the docs of one request method, and sends the misses to the model in chunks.
   `requests` and `responses` convert both ways, and `seeds` knows the script's random seeds.

`backends` says what sets each backend apart. `transformers` and `api` hold what is special to the
transformers backend and to API clients.

`pipeline_view` and `evidence` serve only `evalcache.legacy`, which checks lighteval's own cache.
"""
