"""Turns the results of the scan into the report, the HTML page and the clean data.

- `findings` builds the findings and tables of the JSON report, with `families` for models.
- `verdict` decides which findings block.
- `scores` splits a run's scores into clean and leaked items.
- `page` writes `--html`, from the files in `templates/`.
- `clean` and `clean_folder` write `--write-clean`, to one file or to a folder.
"""
