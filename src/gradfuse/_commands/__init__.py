"""One module for each subcommand, which is named after it. Private modules are not commands.

A command has `HELP`, `add_flags(parser)` and `run(given)`, which returns the exit status. One that works on a user's
function gets its flags, and what they stand for, from `_target`.
"""
