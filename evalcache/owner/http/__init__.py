"""The owner's side of HTTP. The hooks in a child and the `proxy` both bring their calls here.

`calls` decides what becomes of each. `routes` says which are calls of a model, `requests` keys
those, and `replies` reads their answers. `other_posts` notes the rest, which may change a server.
"""
