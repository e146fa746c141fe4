"""A store: immutable, checksummed parquet files, and the rules for writing and reading them.

A *partition* is the folder of one model and task. Each file in it is a *segment* of `rows`.

- `files` is the interface to a folder, with its `lease`, and `s3` the same to a bucket, through a
  `remote_file`. `layout`
  names the places in either.
- `partition` holds the read and write rules that a run uses. `histories` stores a conversation's
  messages once.
- `inspection` reads all that can be trusted of a segment. `catalog`, `records`, `export`, `verify`,
  `upkeep` and `removal` build the store's commands on it.
- `neighbours` finds the rows that are near a miss.
- `runs`, `failures`, `usage`, `last_use` and `notes` keep the small files beside the segments.
"""
