"""The rows of the table: each one's data, teacher, target and published results."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.suite import splits

MINILM_L6 = "sentence-transformers/all-MiniLM-L6-v2"
MINILM_L3 = "sentence-transformers/paraphrase-MiniLM-L3-v2"
BERT_TINY = "google/bert_uncased_L-2_H-128_A-2"


@dataclass(frozen=True)
class ShortRun:
    """A reduced version of a row that takes days on a CPU: one `kd` student, and samples of the splits."""

    student: str
    steps: int
    max_rows_by_split: Mapping[str, int]
    teacher_settings: Mapping[str, int] = field(default_factory=dict)
    batch_size: int = 32


@dataclass(frozen=True)
class Row:
    """One data set, with the quality that a student must keep.

    Attributes:
        name: The data set's directory in the data directory.
        prepare_task: Writes its splits.
        flop_reduction: The teacher's FLOPs divided by the student's must round to at least this.
        min_retention: The fraction of the teacher's test score that the student must reach.
        max_drop: Alternatively, the points by which it may be lower.
        fine_tuned_teacher: A teacher that is used unchanged. Without one, MINILM_L6 is fine-tuned.
        small_model: The off-the-shelf model for plain fine-tuning.
        seed_count: The default number of seeds.
        is_classification: Whether TF-IDF, model2vec and SetFit apply.
        shape_above_tfidf: A student that must also score above TF-IDF.
        published: Results from papers, which have other teachers and may have other splits.
        short_run: What `--short` runs instead of the default settings.
    """

    name: str
    prepare_task: Callable[[Path, splits.SplitWriter], splits.PreparedTask]
    flop_reduction: int
    min_retention: float | None = None
    max_drop: float | None = None
    fine_tuned_teacher: str | None = None
    small_model: str = BERT_TINY
    seed_count: int = 1
    is_classification: bool = True
    shape_above_tfidf: str | None = None
    published: tuple[str, ...] = ()
    short_run: ShortRun | None = None

    def is_target_met(self, student_score: float, teacher_score: float) -> bool:
        if self.max_drop is not None:
            return round(100 * (teacher_score - student_score), 6) <= self.max_drop
        assert self.min_retention is not None
        return student_score >= self.min_retention * teacher_score

    def format_target(self) -> str:
        if self.max_drop is not None:
            return f"{self.flop_reduction}x, within {self.max_drop:g} points"
        return f"{self.flop_reduction}x, {self.min_retention:.1%} kept"


ROWS = (
    Row(
        "sst2",
        splits.prepare_sst2,
        flop_reduction=10,
        min_retention=0.985,
        fine_tuned_teacher="distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        small_model=MINILM_L3,
        published=("TinyBERT 92.6 of 93.4 at 9.4x", "CoFi 90.4 at 12x", "XtremeDistil 91.2 of 93.2 at 8.7x"),
        short_run=ShortRun("4x256", steps=1500, max_rows_by_split={"train": 20_000}),
    ),
    Row(
        "squad",
        splits.prepare_squad,
        flop_reduction=8,
        min_retention=0.90,
        fine_tuned_teacher="distilbert/distilbert-base-cased-distilled-squad",
        small_model=MINILM_L3,
        is_classification=False,
        published=("TinyBERT 82.1 of 88.4 at 9.4x", "TextBrewer 4x312 84.0 of 88.6", "CoFi 82.6 at 8.7x"),
        short_run=ShortRun(
            "6x256", steps=600, max_rows_by_split={"train": 10_000, "dev": 150, "test": 300}, batch_size=8
        ),
    ),
    Row(
        "wikineural_en",
        splits.prepare_wikineural,
        flop_reduction=15,
        min_retention=0.96,
        fine_tuned_teacher="dslim/bert-base-NER",
        small_model=MINILM_L3,
        is_classification=False,
        published=("TextBrewer 4x312 89.1 of 91.1, on CoNLL-2003",),
        short_run=ShortRun("6x256", steps=600, max_rows_by_split={"train": 20_000, "dev": 400, "test": 800}),
    ),
    Row("uner_ewt", splits.prepare_uner, flop_reduction=8, min_retention=0.96, is_classification=False),
    Row(
        "qnli",
        splits.prepare_qnli,
        flop_reduction=8,
        min_retention=0.96,
        published=("TinyBERT 87.7 of 90.9 at 9.4x", "CoFi 86.1 at 12x", "XtremeDistil 89.5 of 91.7 at 8.7x"),
        short_run=ShortRun(
            "3x192",
            steps=700,
            max_rows_by_split={"train": 20_000, "dev": 500, "test": 1500},
            teacher_settings={"steps": 250},
        ),
    ),
    Row("sentiment_sentences", splits.prepare_sentiment_sentences, flop_reduction=8, max_drop=2, seed_count=3),
    Row("banking77", splits.prepare_banking77, flop_reduction=8, max_drop=0.5, seed_count=3, shape_above_tfidf="2x128"),
)
ROWS_BY_NAME = {row.name: row for row in ROWS}
