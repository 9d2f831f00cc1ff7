"""Which replica gets a request, and when.

`pool` is the entrance, and `state` is what it keeps across reloads. The rest has three jobs:

- Who is there: a `replica_set`, in which a `monitor` probes each replica, a `watchdog` examines a
  silent one, and `health` judges it.
- Who gets the request: one of the `policies` chooses among the candidates, and the request holds
  a `lease`. `adaptive` goes by `load` and `prefixes`, and hears from the replicas' `reports` and
  from its `peers`.
- Who goes first: the `queue`, within the limits that `places` keeps over all processes.
"""
