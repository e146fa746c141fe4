"""`evalcache audit`, `repair` and `migrate`, which work on the files of lighteval's own cache.

"Stock" lighteval, meaning lighteval without evalcache, files each answer under its row number. So
it can serve an answer for the wrong question. A row is "proved" if what it recorded of its input
shows which question it answers.

- `jobs` has the three commands. To learn the docs and the model, it starts the user's lighteval
  command, inside which `in_command` does the work.
- `stock` finds and reads cache files, and `matching` finds the docs that a row answers.
- `audit` reads a file against its docs, and reports on it. `repair` rewrites a file from that
  reading, and `migrate` imports its proved rows into a store.
- `details` audits the details files of a finished evaluation.

Results are dicts in the form that `--json` prints, which docs/reference/stock-caches.md describes.
"""
