"""The HTTP server: listening, worker processes, signals, and the protocol that clients speak.

It knows nothing of routes. They read a request with `body`, and answer through a `ResponseWriter`
(`writer`). The gateway's own protocol (`connection`) gives them one directly, in `exchange`.
"""
