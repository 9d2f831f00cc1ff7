"""Generating text.

A `generation` is one model's answer to one request. `preparing` turns the request into what each
kind of replica takes, and `fitting` makes that fit the context. `choices` follows the answers
through their attempts, `resuming` continues one whose replica failed, and `steps` sends the
several requests of one that is forced or guided. `usage` adds up the tokens.
"""
