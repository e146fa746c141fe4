"""Writes a comparison of runs as the HTML page of `evalcache report`.

`write` fills the files in `templates/` with the data of the page's three views:

- `overview` describes each run, and how it differs from the first.
- `charts` has the scores. `repeats` finds the runs that share a row there.
- `table` has the answers. `questions` gathers the requests that make up one of its rows, and
  `reply_scores` finds the scores that belong to them.
"""
