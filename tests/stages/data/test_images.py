"""Reading images and boxes, and the metrics of the kinds that use them."""

import base64
import io
import json

import datasets
import numpy as np
import pyarrow.parquet
import pytest
import webdataset
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image
from pycocoevalcap.cider.cider import Cider

from stages.config import BaseTaskConfig, TaskConfig
from stages.core.errors import StillhouseError
from stages.data import images
from stages.data.readers.data_file import DataFile
from stages.data.shards import ShardSet
from stages.tasks import InvalidRowError, create_task_kind
from stages.tasks.boxes import compute_iou, format_box, parse_box
from stages.tasks.cider import CIDER_D
from stages.tasks.vqa import compute_soft_scores
from tests.helpers.task_params import configure_vision_task

SENTENCES = st.lists(st.sampled_from(["a", "red", "cat", "dog", "on", "mat"]), min_size=1, max_size=9).map(" ".join)


def encode_image(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def create_image_ref(content):
    return images.ImageRef.from_content(lambda: content, "x.png", "line 1")


def read_examples(path, **task_settings):
    kind = create_task_kind(TaskConfig(**task_settings).model_dump(include=set(BaseTaskConfig.model_fields)))
    return list(kind.read_examples(DataFile(path, image_directory=path.parent), labelled=True))


@given(st.lists(st.tuples(SENTENCES, st.lists(SENTENCES, min_size=1, max_size=4)), min_size=2, max_size=8))
def test_cider_d_matches_pycocoevalcap(rows):
    predictions, references = zip(*rows, strict=True)
    predictions_by_id = {index: [prediction] for index, prediction in enumerate(predictions)}
    _, expected_scores = Cider().compute_score(dict(enumerate(references)), predictions_by_id)
    targets = [{"references": texts} for texts in references]
    assert CIDER_D.compute_statistics(predictions, targets) == pytest.approx(expected_scores, abs=1e-9)


def test_vqa_soft_scores_match_the_published_table():
    scores = compute_soft_scores(["Two"] * 4 + ["the cat."] * 3 + ["dog"] * 2 + ["1,000"])
    assert scores == pytest.approx({"2": 1, "cat": 0.9, "dog": 0.6, "1000": 0.3})
    assert compute_soft_scores(["A"]) == {"a": 1}


@given(st.integers(100, 4000), st.integers(100, 4000), st.floats(0, 0.5), st.floats(0.2, 0.5))
def test_a_box_round_trips_through_location_tokens(width, height, start, extent):
    box = [start * width, start * height, (start + extent) * width, (start + extent) * height]
    image_size = (width, height)
    decoded_box = parse_box(format_box(box, image_size), image_size)
    assert compute_iou(box, decoded_box) > 0.98


def test_color_modes_transparency_and_rotation_decode_to_the_same_pixels():
    gray = Image.fromarray(np.tile(np.uint8([[0] * 6 + [255] * 2]), (4, 1)))
    black = gray.point(lambda _: 0)
    alpha = gray.point(lambda value: 255 - value)
    rotated = gray.rotate(90, expand=True)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # The orientation that undoes the rotation.
    contents = [
        encode_image(gray),
        encode_image(Image.merge("RGBA", [black, black, black, alpha])),
        encode_image(gray.convert("P")),
        encode_image(Image.fromarray(np.uint16(gray) * 200)),
        encode_image(rotated, exif=exif),
        encode_image(gray.convert("CMYK"), "TIFF"),
        encode_image(rotated, "TIFF", exif=exif),
    ]
    rgb_ref = create_image_ref(encode_image(gray.convert("RGB")))
    expected_pixels = images.load_pixels([rgb_ref], 16)
    for image_ref in map(create_image_ref, contents):
        assert image_ref.size == (8, 4)
        np.testing.assert_array_equal(images.load_pixels([image_ref], 16), expected_pixels)


def test_paths_coco_and_base64_give_the_same_examples(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(40, 60, 3), dtype=np.uint8)
    content = encode_image(Image.fromarray(pixels))
    (tmp_path / "a b.PNG").write_bytes(content)
    (tmp_path / "rows.csv").write_text('Image;Text;Box\n\na b.PNG;cup;"5, 6, 25, 36"\n')
    examples = read_examples(tmp_path / "rows.csv", kind="grounding")

    annotations = [{"image_id": 7, "category_id": category_id, "bbox": [5, 6, 20, 30]} for category_id in (1, 2, 2)]
    categories = [{"id": 1, "name": "cup"}, {"id": 2, "name": "fork"}]
    coco = {"images": [{"id": 7, "file_name": "a b.PNG"}], "annotations": annotations, "categories": categories}
    (tmp_path / "coco.json").write_text(json.dumps(coco))
    examples += read_examples(tmp_path / "coco.json", kind="grounding", box_format="xywh")

    for encode in (base64.b64encode, base64.urlsafe_b64encode):
        (tmp_path / "rows.tsv").write_text(f"1\tcup\t5,6,20,30\t{encode(content).decode()}\n")
        examples += read_examples(tmp_path / "rows.tsv", kind="grounding", text=1, label=2, image=3, box_format="xywh")

    table = {"image": [{"bytes": content, "path": None}], "text": ["cup"], "box": [[5, 6, 25, 36]]}
    pyarrow.parquet.write_table(pyarrow.table(table), tmp_path / "rows.parquet")
    examples += read_examples(tmp_path / "rows.parquet", kind="grounding")
    datasets.Dataset.from_dict(table).cast_column("image", datasets.Image()).save_to_disk(tmp_path / "saved")
    examples += read_examples(tmp_path / "saved", kind="grounding")

    assert len(examples) == 6
    for example in examples:
        assert (example.texts, example.target) == (examples[0].texts, examples[0].target)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("gone.png,x,1 1 5 5", "line 2: there is no image"),
        ("../up.png,x,1 1 5 5", "is outside"),
        ("text.jpg,x,1 1 5 5", "text.jpg is not a valid"),
        ("huge.png,x,1 1 5 5", "huge.png has over"),
        ("fine.png,x,5 5 2 2", "box_format: xywh"),
        ("fine.png,x,0.1 0.1 0.5 0.5", "Give pixels"),
        ("fine.png,x,1 2 3", "not four numbers"),
        ("photo!,x,1 1 5 5", "is not an image"),
    ],
)
def test_an_invalid_image_or_box_raises_an_error(tmp_path, monkeypatch, row, message):
    monkeypatch.setattr(images, "MAX_IMAGE_PIXELS", 200)
    for name, image_size in {"fine.png": 10, "huge.png": 20}.items():
        Image.new("RGB", (image_size, image_size)).save(tmp_path / name)
    (tmp_path / "text.jpg").write_text("not found")
    (tmp_path / "rows.csv").write_text(f"image,text,box\n{row}\n")
    with pytest.raises(StillhouseError, match=message):
        read_examples(tmp_path / "rows.csv", kind="grounding")


def test_an_annotated_image_size_must_be_absent_or_match():
    kind = create_task_kind({"kind": "grounding", "image": "image"})
    image = create_image_ref(encode_image(Image.new("RGB", (40, 30))))
    box = {"corners": ["1", "2", "20", "25"]}
    for size_field in ({}, {"size": ["", ""]}, {"size": ["40", "30"]}):
        assert kind.parse_image_target(box | size_field, image)["box"] == [1, 2, 20, 25]
    with pytest.raises(InvalidRowError, match="an image of 40px by 30px"):
        kind.parse_image_target(box | {"size": ["40px", "30px"]}, image)


def test_images_are_stored_once_and_a_truncated_one_is_reported(project):
    configure_vision_task(project, "vqa")
    del project.params["task"]["dev"]
    project.run("shard-task")
    shards = ShardSet(project.output_directory / "shard-task")
    samples = webdataset.WebDataset(str(shards.directory / "images-00000.tar"), shardshuffle=False)
    png_count = sum(name.endswith("png") for sample in samples for name in sample)
    assert png_count == 120
    assert set(shards.list_images("train")).isdisjoint(shards.list_images("dev"))
    path = project.directory / "images/train-3.png"
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(StillhouseError, match="line 4: train-3.png is not a valid"):
        project.run("shard-task")
