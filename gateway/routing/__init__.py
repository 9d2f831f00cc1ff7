"""Which replica gets a request.

`pool` is the entrance. It keeps a `roster` of replicas, each with a `monitor` that probes it and a
`health` that judges it. One of the `policies` chooses among them, and the request holds a `lease`.
"""
