"""The owner's side of HTTP. The hooks in a child and the `proxy` both bring their calls here.

`calls` decides what becomes of each. `routes` says which are calls of a model, `requests` keys
those, and `replies` reads their answers. All three read through `formats`. `other_posts` notes the
rest, which may change a server, and `model_lists` keeps a server's list of models for a replay.
"""
