"""Visual entailment: whether an image implies a sentence."""

from collections.abc import Iterable, Sequence
from typing import Any

from typing_extensions import override

from stages.core.io import JsonDict
from stages.data.images import ImageRef
from stages.model_config import HeadConfig
from stages.tasks.errors import InvalidRowError
from stages.tasks.examples import Example, GenerationTarget, parse_text_cell
from stages.tasks.text_metrics import EXACT_MATCH
from stages.tasks.vision_language import VisionLanguageTask

MAX_ENTAILMENT_LABELS = 20


class VisualEntailment(VisionLanguageTask):
    """Ranks the labels of the training file, which are stored in `metadata["classes"]`."""

    agreement = EXACT_MATCH
    task_metrics = {"accuracy": EXACT_MATCH}

    @override
    def build_instruction(self, texts: Sequence[str]) -> tuple[str, ...]:
        """Build the instruction from `texts`, an optional premise and the hypothesis. The classes are the choices."""
        premise_clause = f' and "{texts[0]}"' if len(texts) > 1 else ""
        instruction = f'does the image{premise_clause} imply "{texts[-1]}"?'
        return instruction, *self.metadata.get("classes", ())

    @override
    def parse_image_target(self, value: Any, image: ImageRef) -> GenerationTarget:
        label = parse_text_cell(value, self.label_columns[0])
        return {"references": [label.casefold()]}

    @override
    def infer_metadata(
        self, examples: Iterable[Example], teacher_head: HeadConfig | None, head_is_fixed: bool
    ) -> JsonDict:
        classes = sorted({example.target["references"][0] for example in examples})
        is_unlabelled = head_is_fixed and not classes
        if not is_unlabelled and not 2 <= len(classes) <= MAX_ENTAILMENT_LABELS:
            raise InvalidRowError(
                f"it has {len(classes)} different labels. Give from 2 to {MAX_ENTAILMENT_LABELS}, or use `kind: vqa`."
            )
        return {"classes": classes}

    @override
    def normalize_target(self, target: GenerationTarget) -> GenerationTarget:
        (label,) = target["references"]
        classes = self.metadata.get("classes")
        if classes and label not in classes:
            raise InvalidRowError(f"no training row has the label {label!r}. Use one of {', '.join(classes)}.")
        return target


KIND = VisualEntailment
