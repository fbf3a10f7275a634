"""How far 16-bit arithmetic moves the top logits: the reason for `fidelity.gpu_tolerance`.

It runs the baseline in bfloat16 on the CPU, against the float32 golden. A GPU sums in another
order, so this is a guide to Metal and CUDA, not a measurement of them.
"""

import sys

from benchmarks.bench import at_most, dense_arena
from mlx_referee.tracks.runtime import load_runtime
from mlx_referee.tracks.speed.fidelity import compare


def main() -> bool:
    with dense_arena() as (arena, golden):
        source = arena.baseline.code / "runtime.py"
        source.write_text(source.read_text().replace("mx.float32", "mx.bfloat16"))
        case, tolerance = golden.cases[0], arena.challenge.fidelity.gpu_tolerance
        with load_runtime(arena, arena.baseline) as runtime:
            answers = zip(case.steps, runtime.batch([case]), strict=True)
            errors = sorted(compare(step, answer, tolerance).error for step, answer in answers)
    print(f"median logit error {errors[len(errors) // 2]:.3f} over {len(errors)} steps")
    return at_most("largest logit error in bfloat16", errors[-1], tolerance)


if __name__ == "__main__":
    sys.exit(not main())
