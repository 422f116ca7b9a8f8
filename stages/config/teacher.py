"""The sections of a params file for the models that are learned from: `teacher` and `annotator`."""

import re
from typing import Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, field_validator, model_validator

from stages.config.base import BaseConfig, PositiveInt, StringTuple
from stages.config.training import TrainingConfig

OPENAI_HOST = "api.openai.com"
_ENDPOINT_SETTINGS = {
    "api_key_variable", "attempt", "concurrency", "max_failures", "max_requests", "max_tokens", "retries", "timeout",
}  # fmt: skip

DEFAULT_RERANKING_TEACHER = "cross-encoder/ms-marco-MiniLM-L6-v2"


class TeacherConfig(TrainingConfig):
    """The teacher model, and the settings of its fine-tuning."""

    model: str = Field(
        default="sentence-transformers/all-MiniLM-L6-v2",
        description="A Hugging Face hub name or a model directory. The default is google-t5/t5-small for a task with "
        "images, and cross-encoder/ms-marco-MiniLM-L6-v2 for `reranking`.",
    )
    train: bool = Field(default=True, description="Fine-tune the teacher on the task. If false, it is used unchanged.")
    pretrain: bool = Field(default=False, description="Train from random weights, using only the model's architecture.")
    crf: bool = Field(default=False, description="Add a conditional random field to a tagging head.")
    pooling: Literal["first", "mean", "span"] | None = Field(
        default=None,
        description="How the head of a T5 encoder pools hidden states. For a relation task the default is `span`.",
    )
    image_encoder: str = Field(
        default="facebook/dinov2-small",
        description="The ResNet, ViT or DINOv2 to add to a teacher that has no image encoder.",
    )
    image_layers: PositiveInt | None = Field(
        default=None, description="Number of leading image encoder layers (ResNet stages) to keep. By default, all."
    )
    image_grid: PositiveInt | None = Field(
        default=None,
        description="Average-pool image features to this many positions on each side. Students keep the grid. By "
        "default, the encoder's own.",
    )
    train_images: bool = Field(default=False, description="Also train the image encoder, which is otherwise frozen.")
    self_critical: TrainingConfig | None = Field(
        default=None, description="Training settings for a second, self-critical stage of a captioning teacher."
    )


class AnnotatorConfig(BaseConfig):
    """The model that gives class probabilities for the task's texts, on which the teacher is trained."""

    model: str = Field(description="A hub name or a model directory or, with `endpoint`, the server's model name.")
    endpoint: str | None = Field(default=None, description="The base URL of an OpenAI-compatible server.")
    prompt: str | None = Field(
        default=None,
        description="Jinja template of the prompt, or of an NLI hypothesis. The default prompt has the text and the "
        "classes.",
    )
    choices: StringTuple | None = Field(
        default=None, description="The annotator's answer for each of `task.classes`. By default, the class's name."
    )
    calibrate: Literal["auto"] | bool = Field(
        default="auto",
        description="Divide the probabilities by the annotator's class prior. `auto` does so if the score on labelled "
        "dev rows improves.",
    )

    # Only with `endpoint`
    api_key_variable: str | None = Field(
        default=None,
        description="The environment variable with the API key. By default, `OPENAI_API_KEY` for "
        "https://api.openai.com, and otherwise none.",
    )
    max_requests: int = Field(
        default=1000,
        ge=0,
        description="Maximum number of new requests, excluding retries. If more are needed, none is sent.",
    )
    max_tokens: PositiveInt | None = Field(
        default=None,
        description="Maximum tokens in a reply. By default, enough for the longest answer. If you raise it, as for a "
        "reasoning model, only truncated replies are requested again.",
    )
    attempt: PositiveInt = Field(
        default=1,
        description="Raise it after fixing the server to request the stored unusable answers, such as empty replies "
        "and rejections, once more.",
    )
    concurrency: int = Field(
        default=4, ge=1, le=256, description="Maximum number of requests in flight. The first request is sent alone."
    )
    retries: int = Field(
        default=5, ge=0, le=20, description="Number of retries of one request, with exponential backoff."
    )
    timeout: float = Field(default=60, gt=0, le=3600, description="Timeout of one attempt, in seconds.")
    max_failures: int = Field(
        default=0,
        ge=0,
        description="Number of requests that may still fail after their retries. Their texts count as unanswered.",
    )

    @field_validator("endpoint")
    @classmethod
    def _check_endpoint(cls, url: str | None) -> str | None:
        if url is None:
            return None
        if re.search("[@?#]", url):
            raise ValueError(
                "the URL is recorded, so it may have no login or query. Put the key in the environment variable that "
                "`api_key_variable` names"
            )
        if not re.fullmatch(r"https?://([\w.-]+|\[[\da-fA-F:]+\])(:\d{1,5})?(/\S*)?", url):
            raise ValueError("use the server's base URL, such as http://127.0.0.1:8000/v1")
        return url.rstrip("/").removesuffix("/chat/completions")

    @field_validator("api_key_variable")
    @classmethod
    def _check_api_key_variable(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
            raise ValueError("use the upper-case name of an environment variable, and not the key itself")
        return name

    @model_validator(mode="after")
    def _check_endpoint_settings(self) -> Self:
        changed_names = [name for name in _ENDPOINT_SETTINGS if getattr(self, name) != self._get_default(name)]
        if changed_names and not self.endpoint:
            raise ValueError(f"`{min(changed_names)}` applies only with an `endpoint`. Set that, or remove it")
        return self

    @property
    def is_openai_endpoint(self) -> bool:
        """Whether `endpoint` is OpenAI's own API, over HTTPS."""
        url = urlsplit(self.endpoint or "")
        return url.scheme == "https" and url.hostname == OPENAI_HOST

    @property
    def resolved_api_key_variable(self) -> str | None:
        """The environment variable whose value is sent to `endpoint`, or None if no key is sent."""
        if self.api_key_variable is None and self.is_openai_endpoint:
            return "OPENAI_API_KEY"
        return self.api_key_variable

    @classmethod
    def _get_default(cls, name: str) -> object:
        return cls.model_fields[name].default
