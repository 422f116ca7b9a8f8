"""Synthetic case notes, built from the example's diagnosis phrases. A record has the fields for every kind of task."""

import json
import random
from typing import Any, NamedTuple

SEED = 776
NOTE_SPLIT_SIZES = {"train": 800, "dev": 150, "test": 150}
NOTE_FILES = tuple(f"notes-{split}.jsonl" for split in NOTE_SPLIT_SIZES)
MAX_PHRASE_WORDS = 6
SAME_CHAPTER_PROBABILITY = 0.5
# Each entry is (relation of diagnosis {0} to diagnosis {1}, text, question answered by {0}, question answered by {1}).
NOTE_TEMPLATES = [
    ("caused_by", "Admitted with {0} , brought on by {1} .", "What was the admission for?", "What was the cause?"),
    ("caused_by", "{1} has led to {0} .", "What followed?", "What was the cause?"),
    ("replaces", "We now suspect {0} rather than {1} .", "What is suspected?", "What was ruled out?"),
    ("replaces", "Tests exclude {1} and confirm {0} .", "What was confirmed?", "What was ruled out?"),
    ("no_relation", "Seen for {0} . A parent had {1} .", "What is the visit for?", "What runs in the family?"),
    ("no_relation", "History of {1} . Today : {0} .", "What is the visit for?", "What is in the history?"),
]


class Diagnosis(NamedTuple):
    """A diagnosis phrase and its ICD-10-CM chapter."""

    phrase: str
    chapter: str


def _render_template(template: str, phrases: tuple[str, str]) -> tuple[list[str], list[str], dict[str, list[int]]]:
    """Return the note's tokens, their BIO tags, and each placeholder's [start, end) character offsets in the note."""
    tokens: list[str] = []
    tags: list[str] = []
    spans = {}
    for template_token in template.split():
        if not template_token.startswith("{"):
            tokens.append(template_token)
            tags.append("O")
            continue
        phrase_tokens = template_token.format(*phrases).split()
        start_offset = sum(len(token) + 1 for token in tokens)  # A space follows each token.
        end_offset = start_offset + len(" ".join(phrase_tokens))
        spans[template_token] = [start_offset, end_offset]
        tokens.extend(phrase_tokens)
        tags.append("B-diagnosis")
        tags.extend("I-diagnosis" for _ in phrase_tokens[1:])
    return tokens, tags, spans


def _compute_similarity(first: Diagnosis, second: Diagnosis) -> int:
    """Return a score from 0 to 4: one point for each common word, up to two, and two for the same chapter."""
    common_words = set(first.phrase.lower().split()) & set(second.phrase.lower().split())
    similarity = min(len(common_words), 2)
    if first.chapter == second.chapter:
        similarity += 2
    return similarity


def _generate_note(
    rng: random.Random, diagnoses: list[Diagnosis], diagnoses_by_chapter: dict[str, list[Diagnosis]]
) -> dict[str, Any]:
    first, second = rng.sample(diagnoses, 2)
    if rng.random() < SAME_CHAPTER_PROBABILITY:
        second = rng.choice(diagnoses_by_chapter[first.chapter])
    relation, template, *questions = rng.choice(NOTE_TEMPLATES)
    phrases = (first.phrase, second.phrase)
    tokens, tags, spans = _render_template(template, phrases)
    question_index = rng.randrange(2)
    return {
        "note": " ".join(tokens),
        "chapters": sorted({first.chapter, second.chapter}),
        "tokens": tokens,
        "tags": tags,
        "first": {"phrase": first.phrase, "span": spans["{0}"]},
        "second": {"phrase": second.phrase, "span": spans["{1}"]},
        "relation": relation,
        "closeness": _compute_similarity(first, second),
        "question": questions[question_index],
        "answer": phrases[question_index],
    }


def generate_note_files(rows_by_split: dict[str, list[Diagnosis]]) -> dict[str, str]:
    """Return the content of each split's JSON Lines file, by file name. A split's notes use only its own rows."""
    rng = random.Random(SEED)
    contents = {}
    for file_name, (split, note_count) in zip(NOTE_FILES, NOTE_SPLIT_SIZES.items(), strict=True):
        diagnoses = [row for row in rows_by_split[split] if len(row.phrase.split()) <= MAX_PHRASE_WORDS]
        diagnoses_by_chapter: dict[str, list[Diagnosis]] = {}
        for diagnosis in diagnoses:
            diagnoses_by_chapter.setdefault(diagnosis.chapter, []).append(diagnosis)
        notes = [_generate_note(rng, diagnoses, diagnoses_by_chapter) for _ in range(note_count)]
        contents[file_name] = "".join(json.dumps(note) + "\n" for note in notes)
    return contents
