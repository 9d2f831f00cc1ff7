"""One gateway for each module, with the models of its `MODELS` and a cache in the process."""

from tests.end_to_end.apis.conftest import fleet, gateway, pools, replicas

__all__ = ["fleet", "gateway", "pools", "replicas"]
