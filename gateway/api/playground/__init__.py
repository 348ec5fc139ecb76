"""The playground: a web page at `GET /` that draws a stream token by token."""
