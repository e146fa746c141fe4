"""`--paraphrase`: looks for rewordings of the eval items, with an embedding model.

`neighbours` finds the training passages nearest to each item. `classifier` then decides which of
them are rewordings, and adds those to the results of the scan.
"""
