"""How far 16-bit arithmetic moves the top logits: the reason for `fidelity.gpu_tolerance`.

It runs the baseline in bfloat16 on the CPU, against the float32 golden. A GPU sums in another
order, so this is a guide to Metal and CUDA, not a measurement of them.
"""

import sys

from benchmarks.bench import at_most, dense_context
from mlx_referee.measure.fidelity import FidelityRule
from mlx_referee.measure.runtime import load_runtime


def main() -> bool:
    with dense_context() as (context, golden):
        source = context.baseline.code / "runtime.py"
        source.write_text(source.read_text().replace("mx.float32", "mx.bfloat16"))
        case, tolerance = golden.cases[0], context.challenge.fidelity.gpu_tolerance
        with load_runtime(context, context.baseline) as runtime:
            answers = zip(case.steps, runtime.batch([case]), strict=True)
            errors = sorted(
                FidelityRule(tolerance).compare(step, answer).error for step, answer in answers
            )
    print(f"median logit error {errors[len(errors) // 2]:.3f} over {len(errors)} steps")
    return at_most("largest logit error in bfloat16", errors[-1], tolerance)


if __name__ == "__main__":
    sys.exit(not main())
