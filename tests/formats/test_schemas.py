import json

import jsonschema
import pytest

from mlx_referee.formats.faults import load_schema
from mlx_referee.formats.schemas import DOCUMENTS, schema_of
from mlx_referee.storage.bundled import SCHEMAS


@pytest.mark.parametrize("kind", DOCUMENTS)
def test_each_schema_is_valid_and_up_to_date(kind):
    jsonschema.Draft202012Validator.check_schema(load_schema(kind.SCHEMA))
    assert load_schema(kind.SCHEMA) == json.loads(json.dumps(schema_of(kind))), "run `make schemas`"


def test_no_schema_is_left_over():
    assert {path.name for path in SCHEMAS.iterdir()} == {
        f"{k.SCHEMA}.schema.json" for k in DOCUMENTS
    }


def test_score_json_has_the_keys_that_mlxfast_tools_read():
    phases = ("decode", "prefill")
    wanted = {
        *(f"{side}{phase}_seconds_per_token" for side in ("", "baseline_") for phase in phases),
        *(f"{phase}_speedup{floor}" for phase in phases for floor in ("", "_floor")),
        *(f"passed_{phase}_speedup_floor" for phase in phases),
        *("passed_correctness", "checked_steps", "case_count", "peak_ram_gb"),
        *(f"gpqa_ttft_{key}" for key in ("passed", "pass_count", "case_count")),
        *(f"gpqa_ttft_{key}seconds" for key in ("", "p50_", "max_")),
        *(f"semantic_gpqa_{key}" for key in ("passed", "pass_count", "case_count", "model")),
        *(f"expert_{key}" for key in ("bytes_read", "read_seconds", "hit_rate")),
        *(f"expert_cache_{key}" for key in ("hits", "misses", "evictions")),
        *("bandwidth_gb_per_token", "commit", "timestamp"),
        *(f"{key}_hash" for key in ("harness", "golden", "weights")),
    }
    assert set(load_schema("score")["$defs"]["SpeedMetrics"]["required"]) >= wanted
