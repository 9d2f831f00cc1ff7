"""Mixed requests through two gateways, while replicas and Redis are killed, frozen and hung.

    python -m benchmarks.soak [--seed N] [--requests N] [--clients N] [--sabotage KIND]

`site` starts the servers and `chaos` harms them. `orders` are the requests, `reading` reads their
answers, and `judging` compares those with what the replicas generate. `outsized` is a client that
sends too much.
"""
