"""Finds and reads the eval sets, the training data, and the files of draws and scores.

From a path to rows, for both sides:

- `sources` lists the files behind a path, and `storage` opens them, on disk or in S3.
- `blocks` cuts a file into blocks of rows, with `tables` for CSV and `workbooks` for Excel.
- `token_files` and `shards` read tokenised data, and `decoding` turns it back into text.
- `fields` gets values and texts out of a row.

From training rows to texts: `training_texts`.

From eval rows to an `item.Item` for each question, led by `eval_sets`:

- `nesting` gives each question a row of its own.
- `columns` measures each field, and `layout` decides from that which is the question.
- `harness_logs` and `prompts` recover the questions from the prompts that a harness sent.
- `passages` finds the passages that several questions share.

`draws` reads the files of `--draw`, and `results` those of `--scores`.
"""
