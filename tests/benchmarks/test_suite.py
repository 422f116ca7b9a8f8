"""The suite keeps dev apart from train, chooses on dev, and says what its table is based on."""

from benchmarks.suite.alternatives import Trial, select_trial
from benchmarks.suite.rows import ROWS_BY_NAME
from benchmarks.suite.runs import RunResult, select_student
from benchmarks.suite.splits import SplitWriter, split_by_group, split_treebank
from benchmarks.suite.tables import RowResults, format_results


def test_treebank_dev_has_whole_sentences_whose_phrases_are_not_in_train():
    texts = ["the film is a real joy . ", "is a real joy . ", "real joy ", "a dull and very long film "]
    train, dev = split_treebank([{"sentence": text} for text in texts], sentence_count=2)
    assert dev == [{"sentence": texts[0]}]
    assert train == [{"sentence": texts[3]}]


def test_no_group_is_in_both_train_and_dev():
    records = [{"title": index % 10} for index in range(30)]
    train, dev = split_by_group(records, "title", dev_row_count=5)
    assert (len(train), len(dev)) == (24, 6)
    assert {record["title"] for record in train}.isdisjoint(record["title"] for record in dev)


def test_writer_samples_only_the_limited_splits(tmp_path):
    writer = SplitWriter(tmp_path, {"train": 3})
    rows = list(range(9))
    assert writer.sample_rows("dev", rows) == rows
    sample = writer.sample_rows("train", rows)
    assert len(set(sample)) == 3
    assert sample == sorted(sample)


def test_students_and_trials_are_chosen_on_dev():
    def create_student(flops, dev_score, test_score):
        return {"flops_per_token": flops, "dev": {"accuracy": dev_score}, "test": {"accuracy": test_score}}

    students = {
        "3x256": create_student(22, 0.95, 0.95),
        "3x192": create_student(12.6, 0.92, 0.80),
        "2x128": create_student(4, 0.90, 0.94),
    }
    report = {"metric": "accuracy", "teacher": {"flops_per_token": 100}, "students": students}
    assert [select_student(report, reduction) for reduction in (8, 10, 30)] == ["3x192", "2x128", None]
    trials = [Trial({"lr": 1}, 0.8, 0.9, 1.0), None, Trial({"lr": 2}, 0.9, 0.7, 1.0)]
    assert select_trial("SetFit", trials) == ("SetFit", trials[2], 2, 3)


def test_table_averages_the_finished_seeds():
    runs = [
        RunResult("accuracy", 0.93, "3x192", {"3x192": score, "2x128": 0.90}, 7.9, 60, 600) for score in (0.92, 0.932)
    ]
    banking77 = RowResults(ROWS_BY_NAME["banking77"], "banking77", 3, runs, tfidf_scores=[0.91, 0.91])
    text = format_results([banking77, RowResults(ROWS_BY_NAME["sst2"], "sst2", 1)])
    banking77_line, sst2_line = [" ".join(line.split()) for line in text.splitlines()[2:4]]
    assert banking77_line.startswith("banking77 2 of 3 accuracy 93.0 3x192 92.6 99.6% 7.9x 1.0 min 10.0 min")
    assert banking77_line.endswith("points met; 2x128 90.0 is not above TF-IDF 91.0")
    assert sst2_line.endswith("not finished")
