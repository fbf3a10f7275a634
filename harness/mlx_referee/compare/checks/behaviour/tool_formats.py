"""Reads tool_formats.toml, and makes a stand-in for each format."""

from pathlib import Path

import msgspec

from mlx_referee.compare.checks.behaviour.subjects import StandInWriter, TextSubject
from mlx_referee.compare.checks.behaviour.tools import CALL_SAMPLES, written_reply

_PLAIN = "{% macro plain(value) %}{{ value if value is string else value | tojson }}{% endmacro %}"
_UNQUOTED = """{% macro unquoted(value, mark) %}
{%- if value is string %}{{ mark + value + mark }}
{%- elif value is mapping %}{{ '{' }}
{%- for key, item in value.items() %}{{ key }}:{{ unquoted(item, mark) }}{{ ',' if not loop.last }}
{%- endfor %}{{ '}' }}
{%- elif value is sequence %}[
{%- for item in value %}{{ unquoted(item, mark) }}{{ ',' if not loop.last }}{% endfor %}]
{%- else %}{{ value | tojson }}{% endif %}
{%- endmacro %}"""
_TEMPLATE = """{% for message in messages %}[{{ message.role }}]{{ message.content }}
{%- if message.tool_calls %}
{%- set calls = message.tool_calls | map(attribute='function') | list %}CALLS
{%- endif %}{{ eos_token }}
{%- endfor %}
{%- if add_generation_prompt %}[assistant]{% if enable_thinking %}THINK{% endif %}{% endif %}"""


class ToolFormat(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The file says what each field is."""

    calls: str
    markers: tuple[str, ...]
    thinking: tuple[str, str] | None = None
    settings: dict[str, str] = {}
    variants: dict[str, str] = {}
    lenient: tuple[str, ...] = ()
    omitted: tuple[str, ...] = ()


def tool_formats() -> dict[str, ToolFormat]:
    text = Path(__file__).with_suffix(".toml").read_bytes()
    return msgspec.toml.decode(text, type=dict[str, ToolFormat])


def write_format(writer: StandInWriter, name: str, form: ToolFormat) -> TextSubject:
    opening = form.thinking[0] if form.thinking else ""
    template = _TEMPLATE.replace("THINK", opening).replace("CALLS", form.calls)
    if "plain(" in form.calls:
        template = _PLAIN + template
    if "unquoted(" in form.calls:
        template = _UNQUOTED + template
    title = f"the tool format {name}"
    # The tokenizer is fitted to the replies, so they come from a first one that is not.
    draft = writer.with_template(title, template, markers=form.markers, settings={})
    replies = [written_reply(draft.answers, sample) for sample in CALL_SAMPLES.values()]
    replies += form.variants.values()
    return writer.with_template(
        title, template, markers=form.markers, settings=form.settings, replies=replies
    )
