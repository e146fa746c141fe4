"""The owner's side of HTTP. The hooks in a child and the `proxy` both bring their calls here.

- `calls` decides what becomes of each request.
- `routes` says which are calls of a model, `requests` keys those, and `replies` reads their
  answers. All three read through `formats`.
- `stored_replies` gives an answer or a failure the form in which it is kept, with `masking`.
- `other_posts` notes the requests that may change a server, `model_lists` keeps its list of models
  for a replay, and `server_state` gets past the conversations that it has forgotten.
"""
