"""Uses `tritonclient.http` on a Triton and on the gateway, and prints what each gave."""

import json
import sys

import numpy as np
import tritonclient.http as http
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

triton_url, gateway_url, key = sys.argv[1:]
TEXTS = np.array([["good 猫 good"], ["bad"]], dtype=object)
IDS = np.array([[101, 7592, 102]], dtype=np.int64)


def signed():
    """Anew for each call, since the client adds to the headers that it is given."""
    return {"Authorization": f"Bearer {key}"}


def tensors(binary=True, **arrays):
    return [
        http.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(
            array, binary
        )
        for name, array in arrays.items()
    ]


def infer(client, model, inputs, output, **options):
    result = client.infer(model, inputs, request_id="r-1", headers=signed(), **options)
    head, array = result.get_response(), result.as_numpy(output)
    values = [v.decode() if isinstance(v, bytes) else v for v in array.reshape(-1).tolist()]
    identity = [head["id"], head["model_name"], head["model_version"]]
    return [*identity, str(array.dtype), array.shape, values]


def refusal(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except InferenceServerException as error:
        return [int(error.status()), error.message()]
    return None


def common(client):
    text, as_json = tensors(text=TEXTS), [http.InferRequestedOutput("logits", binary_data=False)]
    best = [http.InferRequestedOutput("logits", class_count=1)]
    gzip = {"request_compression_algorithm": "gzip", "response_compression_algorithm": "gzip"}
    tokens = tensors(input_ids=IDS, attention_mask=np.ones_like(IDS))
    return {
        "live": [client.is_server_live(), client.is_server_ready()],
        "ready": [
            client.is_model_ready("classifier", v, headers=signed()) for v in ("", "1", "99")
        ],
        "metadata": client.get_model_metadata("classifier", headers=signed()),
        "config": client.get_model_config("classifier", "1", headers=signed()),
        "binary": infer(client, "classifier", text, "logits"),
        "json": infer(client, "classifier", tensors(False, text=TEXTS), "logits", outputs=as_json),
        "classes": infer(client, "classifier", text, "logits", outputs=best, model_version="1"),
        "compressed": infer(client, "classifier", text, "logits", **gzip),
        "half": infer(client, "minilm_half", text, "embedding"),
        "tokens": infer(client, "minilm_tokens", tokens, "last_hidden_state"),
        "too_many": refusal(
            client.infer, "classifier", tensors(text=TEXTS.repeat(3, 0)), headers=signed()
        ),
        "wrong_type": refusal(
            client.infer, "classifier", tensors(text=IDS[:, :1]), headers=signed()
        ),
    }


def gateway_only(client):
    text = tensors(text=TEXTS)
    prompt = tensors(
        text_input=np.array(["Say hello"], dtype=object),
        sampling_parameters=np.array(['{"max_tokens": 3}'], dtype=object),
    )
    return {
        "server": client.get_server_metadata(headers=signed())["name"],
        "index": [entry["name"] for entry in client.get_model_repository_index(headers=signed())],
        "alias": infer(client, "sentiment", text, "logits"),
        "text": infer(client, "vllm", prompt, "text_output"),
        "no_key": refusal(client.infer, "classifier", text)[0],
        "forbidden": refusal(client.infer, "reranker", text, headers=signed())[0],
        "version": refusal(client.infer, "classifier", text, "99", headers=signed())[0],
        "unload": refusal(client.unload_model, "classifier", headers=signed())[0],
    }


triton, gateway = (
    http.InferenceServerClient(url.removeprefix("http://")) for url in (triton_url, gateway_url)
)
print(json.dumps([common(triton), common(gateway), gateway_only(gateway)]))
