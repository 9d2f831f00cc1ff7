"""HTTP to the clients.

Routes write to a `wire`. The gateway's own server provides one directly (`connection`,
`exchange`); under any other ASGI server, `asgi` does. `body` reads requests.
"""
