"""One gateway for each module, with the models of its `MODELS`: see `models.py`."""

import pytest

from tests.support.process import Gateway


@pytest.fixture(scope="module")
def fleet(request, module_stage):
    """For each model, its replicas and its settings."""
    models = {}
    for name, (make, settings) in request.module.MODELS.items():
        made = make()
        replicas = [module_stage.start(r) for r in (made if isinstance(made, list) else [made])]
        settings = {"tokenizer": {}, "backends": [r.url for r in replicas], **settings}
        if (tokenizer := settings.pop("tokenizer")) is not None:
            settings["tokenizer"] = module_stage.tokenizer(**tokenizer)
        models[name] = replicas, settings
    return models


@pytest.fixture(scope="module")
def pools(fleet):
    return {name: replicas for name, (replicas, _) in fleet.items()}


@pytest.fixture(scope="module")
def replicas(pools):
    """Each model's first replica."""
    return {name: pool[0] for name, pool in pools.items()}


@pytest.fixture(scope="module")
def gateway(tmp_path_factory, fleet, transport):
    models = {name: settings for name, (_, settings) in fleet.items()}
    config = {"transport": transport, "cache": {"mode": "off"}, "models": models}
    with Gateway(tmp_path_factory.mktemp("gateway"), config) as gateway:
        yield gateway
        assert "Traceback" not in gateway.output


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return request.param


@pytest.fixture(params=["chat", "completions", "triton"])
def front(request):
    return request.param
