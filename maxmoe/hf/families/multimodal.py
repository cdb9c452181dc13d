"""The base of the families whose text model comes with a vision tower, or an audio tower."""

from maxmoe.config.groups.model import Architecture
from maxmoe.hf.families.family import Family
from maxmoe.hf.families.settings import Settings
from maxmoe.io.errors import InputError


class WithTowers(Family):
    """A family whose config.json has its text model's settings in `text_config`.

    A subclass lists this class before the text model's family. Only a model that came with towers is exported as one.
    """

    text_model_type: str
    ties_head_by_default = False
    carried_files = ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json")

    def text_settings(self, theirs: Settings) -> Settings:
        if not isinstance(theirs.get("text_config"), dict):
            raise InputError("config.json lacks text_config.")
        is_tied = theirs.get("tie_word_embeddings", self.ties_head_by_default)
        return theirs["text_config"] | {"tie_word_embeddings": is_tied}

    def read(self, theirs: Settings) -> Settings:
        return super().read(self.text_settings(theirs))

    def prediction_depths(self, theirs: Settings) -> int:
        return super().prediction_depths(self.text_settings(theirs))

    def write(self, config: Architecture) -> Settings:
        text = super().write(config)
        outer = {name: text[name] for name in ("model_type", "tie_word_embeddings")}
        return outer | {
            "architectures": text.pop("architectures"),
            "text_config": text | {"model_type": self.text_model_type},
        }

    def with_carried_settings(self, written: Settings, original: Settings) -> Settings:
        """Keeps all that stands beside `text_config`, since that describes the towers."""
        text = super().with_carried_settings(written["text_config"], original["text_config"])
        of_towers = {name: value for name, value in original.items() if name not in _OF_THE_FILES}
        return of_towers | written | {"text_config": text}


_OF_THE_FILES = ("quantization_config", "auto_map", "transformers_version")  # These are not true of an export.
