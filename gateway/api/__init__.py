"""The HTTP APIs, with one folder for each wire format.

A folder is served if it has a `routes.py` with a function `routers(context)`. `http/` and
`params/` hold what all the formats share.
"""
