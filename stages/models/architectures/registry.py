"""Select the `Architecture` for a model's configuration."""

from stages.model_config import ModelConfig
from stages.models.architectures.bert_architecture import BertArchitecture
from stages.models.architectures.huggingface_architecture import HuggingFaceArchitecture
from stages.models.architectures.interface import Architecture, ElasticArchitecture
from stages.models.architectures.seq2seq_architecture import Seq2SeqArchitecture

ELASTIC_ARCHITECTURES: tuple[ElasticArchitecture, ...] = (BertArchitecture(), Seq2SeqArchitecture())
ARCHITECTURES: tuple[Architecture, ...] = (*ELASTIC_ARCHITECTURES, HuggingFaceArchitecture())


def get_architecture(config: ModelConfig) -> Architecture:
    """Return the architecture that runs `config`. It depends on the head: T5 has a decoder only with a text head."""
    for architecture in ARCHITECTURES:
        if architecture.supports(config):
            return architecture
    raise LookupError(f"No architecture supports the model family {config.family!r}.")


def get_elastic_architecture(config: ModelConfig) -> ElasticArchitecture:
    """Return the architecture of a student or a supernet."""
    for architecture in ELASTIC_ARCHITECTURES:
        if architecture.supports(config):
            return architecture
    raise LookupError(f"No elastic architecture supports the model family {config.family!r}.")
