"""Short ways to read what a gateway reports of itself."""

import shutil

import pytest

from tests.observe.samples import Scrape
from tests.support.process import wait_for


def scrape(gateway, headers=None):
    return Scrape(gateway.http.get("/metrics", headers=headers).raise_for_status().text)


def until_metric(gateway, value, name, **labels):
    """Returns the first scrape that shows it."""
    return wait_for(lambda: (seen := scrape(gateway))(name, **labels) == value and seen)


def line_of(gateway, response):
    return gateway.wait_for_log(message="request", request_id=response.headers["x-request-id"])


def bearer(secret):
    return {"authorization": f"Bearer {secret}"}


def program(name):
    return shutil.which(name) or pytest.skip(
        f"{name} is missing; `scripts/test --real` installs it"
    )
