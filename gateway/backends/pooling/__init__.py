"""Embeddings, classes and scores, as servers give them."""

from gateway.backends.pooling.kserve import KServeBackend
from gateway.backends.pooling.numbers import EncoderFiles
from gateway.backends.pooling.relay import RelayBackend
from gateway.config.models import ModelConfig
from gateway.core.capabilities import Capabilities
from gateway.core.pooling import PoolingBackend, PoolingRequest

__all__ = ["EncoderFiles", "pooling_backend"]


def pooling_backend(
    request: PoolingRequest,
    capabilities: Capabilities,
    adapter: str | None,
    config: ModelConfig,
    encoder: EncoderFiles,
) -> PoolingBackend:
    """The request's way to such a replica. Raises `InvalidRequest` if there is none."""
    if "kserve" in capabilities.apis:
        return KServeBackend(request, capabilities, config, encoder)
    return RelayBackend(request, capabilities, capabilities.name_for(adapter), config.labels)
