"""The page that `evalcache report` writes. Each of its three views has a module."""
