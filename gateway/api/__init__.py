"""The HTTP APIs, with one folder for each wire format.

A folder is served if it has a `routes.py` with a function `routers(context)`. `common/` has what
all the formats share.
"""
