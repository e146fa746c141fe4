"""The commands: their arguments and their output. The logic is in the layers below.

`app` lists the commands, and most other files hold a few of them. `options` has the options that
they share, `output` their ways of printing, and `process` starts the command of `run`.
"""
