"""Holds what the HTML pages of `evalcache report` and `evalcache leaks` share.

`render` makes one self-contained file from a package's templates. Those extend the frame and the
stylesheet in `templates/` here.
"""
