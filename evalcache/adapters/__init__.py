"""The adapters, which turn a harness's requests into evalcache's, and stored data into responses.

`lighteval/`, `lm_eval/` and `inspect_ai/` each cover one harness. Begin at their `attach.py`, which
lists what it patches. `client/` takes their requests to the process that owns the store.

The other files hold what the adapters share:

- `hooks` patches a harness, and checks that what it patches is still there.
- `models` identifies the code that a model runs, and decides whether the model may be cached.
- `routes` works out which server an API client will call.
- `links` finds the URLs in a request, whose targets can change while the request does not.
- `endings` tells a finished answer from a failed one.
- `engines` gives vLLM and SGLang new seeds in a partly cached run.
- `dates` fixes the date that chat templates print, and `pretrained` loads tokenizers from a pack.
- `progress` draws one progress bar in place of a backend's many.
- `score_files` notes where a harness wrote its per-sample results.
"""
