"""Searches the training data for the eval items.

First the eval sets are analysed, once:

- `piece_table` numbers the distinct texts of the items, such as a question or one option. Each is
  called a *piece*.
- `set_statistics` and `symbol_variants` work out which pieces are particular to one item.
- `planner` uses that to write each item's `rules`: what a training row must hold to leak it.
- `targets` collects the result for all sets.

Then `scan.Scanner` checks each block of training data, which it holds as `block_words`:

- `verbatim` finds word-for-word copies, with `exact_search` and `short_anchors`.
- `near` finds edited copies among the candidates of `ngram_index`, with `question_check`.

All of these searches look hashes up in a `hash_index`. A block or a file gives a `scan_result`, and
`corpus` adds those up.
"""
