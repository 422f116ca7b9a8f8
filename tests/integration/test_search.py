"""Retrieval and reranking end to end, from BEIR's layout to the publish gate."""

import json
import stat

import numpy as np
import pytest
import torch
from sklearn.metrics import ndcg_score

import stillhouse
from pipeline import runner
from pipeline.console.summary import format_export_summary
from pipeline.planning.score_plan import ScorePlan
from pipeline.publishing import publish_export
from stages.commands.predict import write_predictions
from stages.core.errors import StillhouseError
from stages.data.shards import ShardSet
from stages.distributed.context import init_distributed
from stages.evaluation.inference import compute_row_outputs
from stages.inference.predictor import Predictor
from stages.models import serialization
from stages.steps.augmenters import create_transfer_augmenters
from stages.steps.export_evaluator import CandidateEvaluator
from stages.tasks.evaluation_set import load_evaluation_sets
from stages.tasks.stored_predictions import load_predictions
from stages.training.training_data import TrainingData
from tests.helpers import search_data, tiny

TEST_INDICES = range(search_data.TRAIN_QUERY_COUNT, search_data.DOCUMENT_COUNT)
PROMPTS = {"query": "my ", "document": "the old "}


@pytest.fixture(autouse=True)
def launch_in_process(project, monkeypatch):
    monkeypatch.setattr(runner, "launch_step", project.launch_step)


@pytest.fixture(scope="module")
def cross_encoder(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("cross_encoder"), labels=["score"])


def compute_test_ndcg(query_model, document_model, texts):
    queries = query_model.encode_query([texts[f"q{index}"] for index in TEST_INDICES])
    documents = document_model.encode_document([texts[f"d{index}"] for index in range(search_data.DOCUMENT_COUNT)])
    grades = np.eye(search_data.DOCUMENT_COUNT)[TEST_INDICES]
    return ndcg_score(grades, query_model.similarity(queries, documents), k=10)


def score_saved_model(project, model_directory):
    project.create_plan()
    step = ScorePlan(str(project.params_path), "", "2030-01-01", "", str(model_directory)).step
    runner.run_standalone_step(step)
    return json.loads((step.directory / "report.json").read_text())


def test_retrieval_scores_equal_those_of_sentence_transformers(project, base_model, capsys):
    from sentence_transformers import SentenceTransformer

    texts = search_data.configure_search_task(project, "retrieval", prompts=PROMPTS)
    (project.directory / "corpus.jsonl").chmod(0o600)
    project.run("export")
    report = project.read_json("export/report.json")
    export_directory = project.output_directory / "export"
    teacher = SentenceTransformer(str(base_model), prompts=PROMPTS)
    student = SentenceTransformer(str(export_directory / "model"))
    scores = report["export"]["test"]
    assert report["metric"] == "ndcg@10"
    assert report["teacher"]["test"]["ndcg@10"] == pytest.approx(compute_test_ndcg(teacher, teacher, texts))
    assert scores["ndcg@10"] == scores["ndcg@10_on_teacher_index"] > 0.3
    assert scores["ndcg@10"] == pytest.approx(compute_test_ndcg(student, teacher, texts))
    assert scores["ndcg@10_on_student_index"] == pytest.approx(compute_test_ndcg(student, student, texts))
    assert score_saved_model(project, export_directory)["test"]["ndcg@10"] == scores["ndcg@10_on_student_index"]

    page = (export_directory / "report.html").read_text()
    assert report["differences"]["queries"][0]["teacher"][0]["text"] in page
    assert not [index for index in TEST_INDICES if texts[f"q{index}"] in page]
    assert "test, student's index" in format_export_summary(project.create_plan())
    for path in (project.output_directory / "index" / "vectors-00000.npy", export_directory / "report.html"):
        assert not path.stat().st_mode & (stat.S_IRGRP | stat.S_IROTH)

    (query,) = stillhouse.Predictor(export_directory).predict([texts["q0"]])
    np.testing.assert_allclose(query["embedding"], student.encode_query(texts["q0"]), atol=1e-4)
    capsys.readouterr()
    for name, content in (("log.csv", f"id,query\n1,{texts['q0']}\n"), ("log.tsv", f"1\t{texts['q0']}\n")):
        (project.directory / name).write_text(content)
        write_predictions(Predictor(export_directory), project.directory / name, None, {})
        np.testing.assert_allclose(json.loads(capsys.readouterr().out)["embedding"], query["embedding"], atol=1e-4)
    write_predictions(Predictor(export_directory, encodes_documents=True), project.directory / "corpus.jsonl", None, {})
    document = json.loads(capsys.readouterr().out.splitlines()[0])
    np.testing.assert_allclose(document["embedding"], student.encode_document(texts["d0"]), atol=1e-4)

    assert publish_export(project.create_plan()) == []
    project.params["task"]["index"] = "student"
    project.params["publish"] = {"tolerance": 20}
    assert not {"index", "teacher", "distill-1"} & set(project.run("export"))
    new_scores = project.read_json("export/report.json")["export"]["test"]
    assert new_scores["ndcg@10"] == scores["ndcg@10_on_student_index"]
    assert publish_export(project.create_plan()) == []


def test_embedder_of_another_teacher_is_rejected_without_judgements(project, tmp_path):
    texts = search_data.configure_search_task(project, "retrieval", train=None, test=None, queries="log.txt")
    (project.directory / "log.txt").write_text("\n".join(texts[f"q{index}"] for index in range(60)))
    project.run("export")
    report = project.read_json("export/report.json")
    assert report["metric"] == "agreement"
    assert report["teacher"]["dev"]["agreement"] == 1
    assert publish_export(project.create_plan()) == []

    project.params["teacher"]["model"] = str(tiny.save_model(tmp_path / "other", seed=1))
    project.run("export")
    assert "index" in [violation.rule for violation in publish_export(project.create_plan())]


def test_teacher_fallback_is_not_scored_again_and_other_dimensions_are_rejected(
    project, base_model, tmp_path, monkeypatch
):
    search_data.configure_search_task(project, "retrieval", index="student")
    project.params["distill"][0] |= {"student": "1x16", "init": "random", "steps": 1}
    project.params["export"]["int8"] = True
    project.params["goal"] = {"max_drop": 8}
    monkeypatch.setattr(CandidateEvaluator, "_run_export", lambda *_: pytest.fail("The teacher ran again."))
    project.run("export")
    report = project.read_json("export/report.json")
    assert report["chosen"] == {"name": "teacher", "precision": "int8"}
    assert report["export"]["test"] == report["teacher"]["int8"]["test"]
    assert publish_export(project.create_plan()) == []

    tiny.save_sentence_model(tmp_path / "truncated", base_model, truncate_dim=32)
    project.params["teacher"]["model"] = str(tmp_path / "truncated")
    project.run("export")
    assert "index" in [violation.rule for violation in publish_export(project.create_plan())]


def test_reranker_keeps_the_activation_and_never_trains_on_test_queries(project, base_model, cross_encoder):
    from sentence_transformers import CrossEncoder, SentenceTransformer

    texts = search_data.configure_search_task(project, "reranking", embedder=str(base_model), top_k=12)
    project.params["task"] |= {"train": "train.tsv[:50]", "dev": "train.tsv[50:]"}
    project.params["teacher"]["model"] = str(cross_encoder)
    project.params["goal"] = {"max_drop": 100}
    project.run("export")
    report = project.read_json("export/report.json")
    export_directory = project.output_directory / "export"
    student = CrossEncoder(str(export_directory / "model"))
    assert isinstance(student.activation_fn, torch.nn.Sigmoid)
    pair = (texts["q0"], texts["d0"])
    (prediction,) = stillhouse.Predictor(export_directory).predict([pair])
    assert prediction["score"] == pytest.approx(student.predict([pair])[0], abs=1e-5)

    embedder = SentenceTransformer(str(base_model))
    documents = [texts[f"d{index}"] for index in range(search_data.DOCUMENT_COUNT)]
    queries = [texts[f"q{index}"] for index in TEST_INDICES]
    candidates = embedder.similarity(embedder.encode(queries), embedder.encode(documents)).topk(12).indices
    pairs = [(query, documents[index]) for query, indices in zip(queries, candidates, strict=True) for index in indices]
    scores = np.zeros((len(queries), len(documents)))
    np.put_along_axis(scores, candidates.numpy(), student.predict(pairs).reshape(len(queries), -1), axis=1)
    expected_ndcg = ndcg_score(np.eye(len(documents))[TEST_INDICES], scores, k=10)
    assert report["export"]["test"]["ndcg@10"] == pytest.approx(expected_ndcg)
    assert score_saved_model(project, export_directory)["test"]["ndcg@10"] == pytest.approx(expected_ndcg)

    training_lists = ShardSet(project.output_directory / "shard-task").get_split("train").iterate_texts()
    training_queries = {query for query, *_ in training_lists}
    assert len(training_queries) > 100  # With spans of the documents.
    assert training_queries.isdisjoint(texts[f"q{index}"] for index in range(50, search_data.DOCUMENT_COUNT))

    assert publish_export(project.create_plan(), is_confirmed=True) == []
    project.params["goal"] = {"max_drop": 101}
    project.run("export")
    assert {violation.rule for violation in publish_export(project.create_plan())} <= {"baseline", "test"}
    assert project.read_json("compare/result.json")["live"]["dev_sets"]["candidate"]["rows"] == 20


def test_search_teacher_is_scored_once_and_subnets_share_a_pass(project, base_model, cross_encoder):
    search_data.configure_search_task(project, "reranking", embedder=str(base_model), top_k=4)
    project.params["teacher"]["model"] = str(cross_encoder)
    project.params["distill"] = [{"method": "ofa", "layers": [2, 1], "hidden": 48, "steps": 2, "batch_size": 16}]
    project.params["export"]["int8"] = True
    project.run("evaluate")

    measure_directory = project.output_directory / "measure"
    test_set = load_evaluation_sets(ShardSet(project.output_directory / "shard-task"))["test"]
    for name in ("2x48", "1x48"):
        student = serialization.load_model(project.output_directory / "prune" / name).eval()
        (outputs,) = compute_row_outputs(student, test_set, init_distributed(), torch.float32)
        assert load_predictions(measure_directory, name, "fp32")["test"] == test_set.decode_predictions(outputs)

    project.params["distill"][0]["steps"] = 1
    assert project.run("evaluate") == ["distill-1", "prune", "measure", "evaluate"]


def test_ranking_losses_do_not_depend_on_micro_batches(projects, cross_encoder):
    weights = []
    for micro_batch_size in (16, 3):
        project = projects(f"micro_batches_of_{micro_batch_size}")
        texts = search_data.configure_search_task(project, "reranking")
        rows = [(texts[f"q{index // 6}"], texts[f"d{index % 100}"]) for index in range(300)]
        tiny.write_csv(project.directory / "pairs.csv", rows, header=("query", "passage"))
        project.params["task"] = {"kind": "reranking", "train": "pairs.csv"}
        project.params["teacher"]["model"] = str(cross_encoder)
        losses = {"logits": 0, "margin": 1, "listwise": 1}
        project.params["distill"][0] |= {"micro_batch_size": micro_batch_size, "transfer_set": None, "losses": losses}
        project.params["distill"][0] |= {"init": "random", "steps": 1, "warmup": 0, "augment": 0}
        project.run("distill-1")
        weights.append(project.load_weights("distill-1")["bert.pooler.dense.weight"])
    torch.testing.assert_close(*weights, atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"documents": None}, "needs `documents`"),
        ({"queries": None}, "set `queries` too"),
        ({"top_k": 5}, "a setting of the kind reranking"),
        ({"kind": "reranking"}, "not a cross-encoder"),
        ({"documents": "missing.jsonl"}, "`task.documents`: cannot read"),
    ],
)
def test_invalid_settings_are_rejected_while_planning(project, settings, message):
    search_data.configure_search_task(project, "retrieval")
    project.params["task"] |= settings
    with pytest.raises(StillhouseError, match=message):
        project.create_plan()


def test_baselines_are_rejected_while_planning(project):
    search_data.configure_search_task(project, "retrieval")
    project.params["export"]["baselines"] = ["dropped_layers"]
    with pytest.raises(StillhouseError, match="`export.baselines` are trained on labels"):
        project.create_plan()


def test_synthetic_rows_keep_their_prompts(project):
    search_data.configure_search_task(project, "retrieval", prompts=PROMPTS)
    project.params["general_corpus"] = "corpus.txt"
    project.run("shard-general")
    project.run("teacher")
    spec = project.create_plan().steps["distill-1"].spec
    data = TrainingData(spec.task, spec.corpus, spec.general_corpus)
    teacher = serialization.load_model(spec.teacher.path / "model")
    rows = data.dataset.rows
    decode_batch = data.task_shards.tokenizer.backend.decode_batch
    for augmenter in create_transfer_augmenters(data, teacher, init_distributed()):
        synthetic_rows = augmenter(rows, np.random.default_rng(0))
        assert not np.array_equal(synthetic_rows.tokens, rows.tokens)
        texts = decode_batch([tokens.tolist() for tokens in synthetic_rows.split_by_sequence(synthetic_rows.tokens)])
        assert texts
        assert all(text.startswith(("my", "the old")) for text in texts)


def test_stored_prompts_are_used_unless_they_are_set(project, base_model, tmp_path):
    search_data.configure_search_task(project, "retrieval")
    prompts = {"query": "my ", "passage": "the "}
    tiny.save_sentence_model(tmp_path / "teacher", base_model, prompts=prompts, similarity_fn_name="dot")
    project.params["teacher"]["model"] = str(tmp_path / "teacher")
    del project.params["distill"]
    plan = project.create_plan()
    assert plan.params.task.prompts.model_dump() == {"query": "my ", "document": "the "}
    assert plan.params.task.similarity == "dot"
    assert len(plan.rounds) == plan.params.round_count == 1
    assert list(map(str, plan.rounds[0].shapes)) == ["2x48", "2x32"]

    project.params["task"] |= {"prompts": {"query": ""}, "test": None}
    new_plan = project.create_plan()
    assert new_plan.params.task.prompts.model_dump() == {"query": "", "document": "the "}
    assert new_plan.steps["index"].key == plan.steps["index"].key
