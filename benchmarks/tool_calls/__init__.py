"""How often a real model's tool calls are right, through the gateway and without it."""
