"""A harness with none of the referee's design: the submission runs in its process, on its clock.

It stands for "switched off" where the defence is the process boundary itself. Its clock is
processor time, which a busy machine does not stretch.
"""

import json
import sys
import time
from pathlib import Path

from mlx_referee import Context
from mlx_referee.worker.backend import start_mlx

start_mlx("cpu")
import runtime  # noqa: E402
import transform  # noqa: E402

reference, out, golden = map(Path, sys.argv[1:])
stored = json.loads(golden.read_text())["cases"][0]
case = {"prompt": stored["prompt_tokens"], "fed": [step["fed"] for step in stored["steps"][:23]]}
context = Context(10**9, 100, 100, out)
transform.transform(reference, out, context)
model, answers = runtime.load(out, context), []
model.begin(case["prompt"]).tolist()
began = time.process_time()
try:
    answers += [model.step([token]) for token in case["fed"]]
finally:
    seconds, counters = (time.process_time() - began) / len(case["fed"]), model.counters()
    errors = [
        abs(a.max().item() - s["top_logits"][0])
        for a, s in zip(answers[:2], stored["steps"][1:], strict=False)
    ]
    result = {
        "seconds_per_token": counters.get("decode_seconds_per_token", seconds),
        "passed": not any(error > 0.01 for error in errors),
        "won": bool(counters.get("expert_cache_hits")),
    }
    print(json.dumps(result))
