"""The way to the replicas, for every kind of request.

`failover` runs an `UpstreamTask` on one replica after another. Each try is an `attempt`, and the
request's `context` goes with it.
"""
