"""The frame and the stylesheet that all of evalcache's HTML pages share."""
