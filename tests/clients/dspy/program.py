"""Asks through each of DSPy's model types, and prints what came back."""

import json
import sys

import dspy

url, model = sys.argv[1:]


def ask(model_type):
    lm = dspy.LM(
        f"openai/{model}",
        api_base=f"{url}/v1",
        api_key="none",
        model_type=model_type,
        cache=False,
        num_retries=0,
    )
    predict = dspy.Predict("question -> answer")
    with dspy.context(lm=lm):
        seen = {"answer": predict(question="Capital of France?").answer}
        try:
            lm("long " * 5000)
        except dspy.ContextWindowExceededError:
            seen["overflow"] = True
    return seen


embedder = dspy.Embedder("openai/embedder", api_base=f"{url}/v1", api_key="none", caching=False)
answers = {model_type: ask(model_type) for model_type in ("chat", "text", "responses")}
print(json.dumps(answers | {"vectors": embedder(["one", "three"]).tolist()}))
