"""What the gateway costs, beside other proxies. `scripts/bench` runs it."""
