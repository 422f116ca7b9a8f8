"""The schema of a params file documents itself."""

from stages.config import Params


def test_every_field_has_a_description():
    schema = Params.model_json_schema()
    undescribed_fields = []
    for section in [schema, *schema["$defs"].values()]:
        for name, field in section["properties"].items():
            if not field.get("description"):
                undescribed_fields.append(f"{section['title']}.{name}")
    assert undescribed_fields == []
