"""The differences between the model families that `ElasticEncoder` runs. They have BERT's layers under other names."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class LayerNames:
    """The Hugging Face module names of an encoder layer, relative to `prefix`.

    `prefix` is a format string, whose `{index}` field is the layer's index.
    """

    prefix: str
    qkv: tuple[str, str, str]
    attention_output: str
    attention_norm: str
    feed_forward_input: str
    feed_forward_output: str
    feed_forward_norm: str


@dataclass(frozen=True)
class VocabularyHeadNames:
    """The Hugging Face names of a masked language modeling head's two modules and its output bias."""

    transform: str
    norm: str
    bias: str


@dataclass(frozen=True)
class BertFamily:
    """The weight names and head activations of one `model_type`.

    Attributes:
        class_prefix: The start of the transformers class names, such as "Bert" in "BertForMaskedLM".
        backbone_prefix: The prefix of the encoder's weight names in a model with a head.
        layer: The names within a layer.
        pooler: The name of a sequence head's first linear layer.
        classifier: The name of a sequence head's last linear layer.
        vocabulary_head: The names within a masked language modeling head.
        pooler_activation: The function of `torch` that follows the pooler.
        vocabulary_activation: The function of `torch.nn.functional` in the vocabulary head. If None, the head
            uses the feed-forward layers' activation.
        is_student_family: Whether students belong to the family. Their sizes differ from those of their source model,
            so config.json is generated instead of copied.
    """

    class_prefix: str
    backbone_prefix: str
    layer: LayerNames
    pooler: str
    classifier: str
    vocabulary_head: VocabularyHeadNames
    pooler_activation: str = "tanh"
    vocabulary_activation: str | None = None
    is_student_family: bool = False


_BERT = BertFamily(
    class_prefix="Bert",
    backbone_prefix="bert.",
    layer=LayerNames(
        prefix="encoder.layer.{index}.",
        qkv=("attention.self.query", "attention.self.key", "attention.self.value"),
        attention_output="attention.output.dense",
        attention_norm="attention.output.LayerNorm",
        feed_forward_input="intermediate.dense",
        feed_forward_output="output.dense",
        feed_forward_norm="output.LayerNorm",
    ),
    pooler="bert.pooler.dense",
    classifier="classifier",
    vocabulary_head=VocabularyHeadNames(
        transform="cls.predictions.transform.dense",
        norm="cls.predictions.transform.LayerNorm",
        bias="cls.predictions.bias",
    ),
    is_student_family=True,
)

_ROBERTA = BertFamily(
    class_prefix="Roberta",
    backbone_prefix="roberta.",
    layer=_BERT.layer,
    pooler="classifier.dense",
    classifier="classifier.out_proj",
    vocabulary_head=VocabularyHeadNames(transform="lm_head.dense", norm="lm_head.layer_norm", bias="lm_head.bias"),
    vocabulary_activation="gelu",
)

_DISTILBERT = BertFamily(
    class_prefix="DistilBert",
    backbone_prefix="distilbert.",
    layer=LayerNames(
        prefix="transformer.layer.{index}.",
        qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        attention_output="attention.out_lin",
        attention_norm="sa_layer_norm",
        feed_forward_input="ffn.lin1",
        feed_forward_output="ffn.lin2",
        feed_forward_norm="output_layer_norm",
    ),
    pooler="pre_classifier",
    classifier="classifier",
    vocabulary_head=VocabularyHeadNames(
        transform="vocab_transform", norm="vocab_layer_norm", bias="vocab_projector.bias"
    ),
    pooler_activation="relu",
)

BERT_FAMILIES = {
    "bert": _BERT,
    "roberta": _ROBERTA,
    "xlm-roberta": replace(_ROBERTA, class_prefix="XLMRoberta"),
    "distilbert": _DISTILBERT,
}
