"""The special token IDs of a model with a trimmed vocabulary."""

import json

import numpy as np

from stages.export.vocabulary import trim_tokenizer
from tests.helpers import tiny


def test_unset_token_ids_stay_unset_and_lists_are_renumbered(tmp_path):
    tiny.save_model(tmp_path)
    vocabulary_size = len(json.loads((tmp_path / "tokenizer.json").read_text())["model"]["vocab"])
    config_path = tmp_path / "generation_config.json"
    config_path.write_text(json.dumps({"forced_bos_token_id": None, "eos_token_id": [3, 21], "bos_token_id": 22}))

    trim_tokenizer(tmp_path, np.delete(np.arange(vocabulary_size), 20))
    assert json.loads(config_path.read_text()) == {
        "forced_bos_token_id": None,
        "eos_token_id": [3, 20],
        "bos_token_id": 21,
    }
