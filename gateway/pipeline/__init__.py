"""The way of every request for a model. It knows nothing of HTTP.

`lifecycle` has the phases. `text`, `pooling`, `audio` and `tokens` are the kinds of request, each
an `Operation` that says what is its own. `fields` guards and completes a request's fields, and
`explaining` shows what would be sent.
"""
