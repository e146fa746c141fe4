"""The adapter for Inspect.

`attach` patches Inspect, and `interception` then takes each `call` of a model through the cache.
`identity` says which model answers, and `requests` what is asked. `scopes` knows the call's
evaluation and sample, `draws` gives each sample its own answers again, and `time_limits` counts the
time of hits.
"""
