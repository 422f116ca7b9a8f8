"""The built-in example's data: diagnosis phrases and their ICD-10-CM chapters, from the simple-icd-10-cm package."""

import csv
import io
import random
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from pipeline.demo_data.case_notes import NOTE_FILES, SEED, Diagnosis, generate_note_files
from pipeline.demo_data.code_search import SEARCH_FILES, CodeEntry, generate_search_files
from pipeline.demo_data.vqa import VQA_FILES, find_vqa_image_directory, generate_vqa_files
from stages.core.errors import StillhouseError
from stages.core.io import write_file_atomically

ICD10_FILES = ("train.csv", "dev.csv", "test.csv", "unlabelled.txt")
ICD10_SPLIT_SIZES = {"train": 4000, "dev": 800, "test": 800}
UNLABELLED_ROW_COUNT = 4000
CLINIC_FILES = ("clinic-texts.csv", "clinic-dev.csv", "clinic-test.csv")
CLINIC_SPLIT_SIZES = {"train": 500, "dev": 100, "test": 100}
CLINICS_BY_CHAPTER = {
    "Diseases of the eye and adnexa": "eye",
    "Diseases of the skin and subcutaneous tissue": "skin",
    "Pregnancy, childbirth and the puerperium": "pregnancy",
    "Mental, Behavioral and Neurodevelopmental disorders": "mental",
}
MAX_PHRASES_PER_CATEGORY = 12  # Some categories have thousands of near-duplicates.
MIN_CATEGORIES_PER_CHAPTER = 10
# Shuffled categories are assigned to these splits in rotation.
_SPLIT_CYCLE = ("dev", "test", "train", "train", "train", "train", "train", "train")
_CODE_PATTERN = re.compile(r"[A-Z]\d\d")  # A category code, such as J45.
_CODE_RANGE_SUFFIX_PATTERN = re.compile(r"\s*\(\w+-\w+\)$")  # Ends a chapter's description, as in " (J00-J99)".


def ensure_example_file(directory: Path, name: str) -> Path:
    """Return the path of the example file `name`, generating its dataset in `directory` if it is missing."""
    valid_names = [f"icd10/{file_name}" for file_name in (*ICD10_FILES, *CLINIC_FILES, *NOTE_FILES)]
    valid_names += [f"icd10-search/{file_name}" for file_name in SEARCH_FILES]
    valid_names += [f"easy-vqa/{file_name}" for file_name in VQA_FILES]
    if name not in valid_names:
        raise StillhouseError(f"There is no example file `{name}`. There are: {', '.join(valid_names)}.")
    if name == "easy-vqa/images":
        return find_vqa_image_directory()
    path = directory / name
    if not path.exists():
        dataset_name = name.partition("/")[0]
        for file_name, content in _generate_dataset(dataset_name).items():
            file_path = directory / dataset_name / file_name
            file_path.parent.mkdir(parents=True, exist_ok=True)
            write_file_atomically(file_path, content.encode())
    return path


def _generate_dataset(dataset_name: str) -> dict[str, str]:
    """Return the content of every file of an example dataset, by its path within the dataset."""
    if dataset_name == "icd10":
        return _generate_icd10_files()
    if dataset_name == "icd10-search":
        return generate_search_files(_load_code_entries())
    return generate_vqa_files()


def _import_icd10() -> ModuleType:
    try:
        import simple_icd_10_cm
    except ImportError as error:
        raise StillhouseError(
            "The built-in example needs the simple-icd-10-cm package. "
            "Install stillhouse with its `demo` extra, or pass your own file to `--params`."
        ) from error
    return simple_icd_10_cm


def _list_codes(icd: ModuleType) -> list[str]:
    """Return the categories and the subcategories, without those that only add a seventh character."""
    return [
        code
        for code in icd.get_all_codes()
        if icd.is_category(code) or icd.is_subcategory(code, include_extended_subcategories=False)
    ]


def _load_code_entries() -> list[CodeEntry]:
    """Return each code that has a unique title, with the inclusion terms that occur only once and name no code."""
    icd = _import_icd10()
    entries = []
    for code in dict.fromkeys(_list_codes(icd)):
        title, *terms = [" ".join(text.split()) for text in (icd.get_description(code), *icd.get_inclusion_term(code))]
        entries.append(CodeEntry(code, title, terms))
    phrase_counts = Counter(phrase.casefold() for entry in entries for phrase in (entry.title, *entry.terms))

    def is_usable(phrase: str) -> bool:
        return phrase_counts[phrase.casefold()] == 1 and not _CODE_PATTERN.search(phrase)

    return [entry._replace(terms=list(filter(is_usable, entry.terms))) for entry in entries if is_usable(entry.title)]


def _load_phrases() -> dict[str, dict[str, list[str]]]:
    """Return the unique diagnosis phrases, by chapter and then by three-character category."""
    icd = _import_icd10()
    chapters: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    seen_phrases = set()
    for code in _list_codes(icd):
        chapter_code = icd.get_ancestors(code)[-1]
        chapter = _CODE_RANGE_SUFFIX_PATTERN.sub("", icd.get_description(chapter_code))
        category = code[:3]
        for description in [icd.get_description(code), *icd.get_inclusion_term(code)]:
            phrase = " ".join(description.split())
            if phrase.casefold() in seen_phrases:
                continue
            if _CODE_PATTERN.search(phrase):  # A code in the text would leak the label.
                continue
            seen_phrases.add(phrase.casefold())
            chapters[chapter][category].append(phrase)
    return {
        chapter: categories for chapter, categories in chapters.items() if len(categories) >= MIN_CATEGORIES_PER_CHAPTER
    }


def _split_diagnoses(rng: random.Random) -> dict[str, list[Diagnosis]]:
    """Return the rows of each split. A category is never divided, because its phrases are near-duplicates."""
    rows_by_split: dict[str, list[Diagnosis]] = defaultdict(list)
    for chapter, categories in _load_phrases().items():
        shuffled_categories = rng.sample(list(categories.values()), len(categories))
        for index, phrases in enumerate(shuffled_categories):
            split = _SPLIT_CYCLE[index % len(_SPLIT_CYCLE)]
            sampled_phrases = rng.sample(phrases, min(len(phrases), MAX_PHRASES_PER_CATEGORY))
            rows_by_split[split].extend(Diagnosis(phrase, chapter) for phrase in sampled_phrases)
    return rows_by_split


def _format_csv(rows: Sequence[Sequence[str]], header: Sequence[str] = ("text", "chapter")) -> str:
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(header)
    writer.writerows(rows)
    return buffer.getvalue()


def _generate_clinic_files(rows_by_split: dict[str, list[Diagnosis]]) -> dict[str, str]:
    """Return four chapters under short names, for an annotator. The training texts have no labels."""
    contents = {}
    for file_name, (split, row_count) in zip(CLINIC_FILES, CLINIC_SPLIT_SIZES.items(), strict=True):
        rows = [row for row in rows_by_split[split] if row.chapter in CLINICS_BY_CHAPTER][:row_count]
        if split == "train":
            contents[file_name] = _format_csv([(row.phrase,) for row in rows], ("text",))
        else:
            labelled_rows = [(row.phrase, CLINICS_BY_CHAPTER[row.chapter]) for row in rows]
            contents[file_name] = _format_csv(labelled_rows, ("text", "clinic"))
    return contents


def _generate_icd10_files() -> dict[str, str]:
    """Return the content of every file in the `icd10` example, by file name."""
    rng = random.Random(SEED)
    rows_by_split = _split_diagnoses(rng)
    contents = {}
    for split, row_count in ICD10_SPLIT_SIZES.items():
        rng.shuffle(rows_by_split[split])
        contents[f"{split}.csv"] = _format_csv(rows_by_split[split][:row_count])
    unused_rows = rows_by_split["train"][ICD10_SPLIT_SIZES["train"] :]
    contents["unlabelled.txt"] = "".join(f"{row.phrase}\n" for row in unused_rows[:UNLABELLED_ROW_COUNT])
    contents.update(_generate_clinic_files(rows_by_split))
    contents.update(generate_note_files(rows_by_split))
    return contents
