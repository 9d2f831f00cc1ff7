"""Turns a request into an answer: translation, attempts, retries, fan-out and resuming."""
