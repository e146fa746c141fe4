"""How text is normalised and compared. Eval items and training data get the same treatment.

- `markup` removes HTML and JSON's escapes.
- `words` splits what is left into words, without case or punctuation.
- `hashing` turns words and n-grams into 64-bit hashes, on which all searches run.
- `symbols` and `lines` look at what surrounds the words of a match, and may rule it out.
- `excerpts` cuts and highlights the texts that a report shows.
"""
