"""`evalcache leaks`: searches training data for eval items, and fails if it finds copies.

Start at `gate.check`, which takes `options.Options` and returns the report. It uses:

- `inputs/` to list and read the files, and to turn eval rows into items;
- `matching/` to index the items, and to scan blocks of training data for them;
- `parallel` to spread that scan over processes or a Ray cluster;
- `paraphrase/` to look for rewordings with an embedding model, if that is asked for;
- `report/` to decide what blocks, and to write the page and the clean data.

`text/` has the text handling that they share. The eval sets are held in memory, and the training
data is streamed.
"""
