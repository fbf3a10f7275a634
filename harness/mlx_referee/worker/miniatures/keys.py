"""Describes what a library reads of a config."""

from dataclasses import dataclass, field

from mlx_referee.worker.miniatures.tables import Config


@dataclass(frozen=True)
class ConfigKeys:
    """A model that wraps a language model has `text` too, for its `text_config`."""

    required: list[str] = field(default_factory=list)
    defaults: Config = field(default_factory=dict)
    text: "ConfigKeys | None" = None

    def reads(self, key: str) -> bool:
        return key in self.required or key in self.defaults

    def missing_from(self, config: Config) -> list[str]:
        missing = [key for key in self.required if key not in config]
        text = config.get("text_config")
        if self.text is not None and isinstance(text, dict):
            missing += [f"text_config.{key}" for key in self.text.missing_from(text)]
        return missing
