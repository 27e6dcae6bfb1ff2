"""Classifies 5,000 reviews under a dollar cap. It stops at the cap, is extended, and finishes."""

import tempfile
from collections import Counter
from pathlib import Path

from exagent import Agent, Budget, Map, ModelResponse, Price, Runtime, Usage
from exagent.testing import FunctionModel

sent = Counter()


async def classify(request):
    review = request.messages[0].content
    sent[review] += 1
    label = "bad" if "broke" in review else "good"
    return ModelResponse(label, usage=Usage(input_tokens=40, output_tokens=4))


model = FunctionModel(classify, price=Price(input=5, output=50))  # $0.0004 a review.
reviews = [f"Review {n}: it {'broke' if n % 5 == 0 else 'works'}" for n in range(5000)]
batch = Map("batch", Agent("classify", model, settings={"max_tokens": 4}), concurrency=16)

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, Runtime(Path(folder, "runs.db")) as rt:
        run = rt.run(batch, reviews, id="reviews", budget=Budget(usd="1.00"))
        finished = [node.output for node in run.nodes[1:] if node.status == "succeeded"]
        print(f"{run.status} ({run.reason}) after {len(finished)} reviews and ${run.usage.usd}")

        rt.extend("reviews", Budget(usd="2.50"), by="ops")
        run = rt.resume("reviews")
        print(f"{run.status} with {dict(Counter(run.output))} for ${run.usage.usd}")
        print(f"No review was sent more than {max(sent.values())} time.")
