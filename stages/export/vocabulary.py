"""Trimming a vocabulary to the tokens in the user's data, and the subwords that can encode any other text."""

import json
import re
from pathlib import Path

import numpy as np

from stages.core.errors import StillhouseError
from stages.core.io import JsonDict
from stages.data.sequences import Array

TRIMMABLE_TOKENIZER_TYPES = ("WordPiece", "BPE", "Unigram")


def _get_token_to_id(tokenizer_model: JsonDict) -> dict[str, int]:
    model_type = tokenizer_model["type"]
    if model_type not in TRIMMABLE_TOKENIZER_TYPES:
        raise StillhouseError(f"A {model_type} vocabulary cannot be trimmed. Set `export.trim_vocabulary: false`.")
    if model_type == "Unigram":
        return {token: token_id for token_id, (token, _score) in enumerate(tokenizer_model["vocab"])}
    return dict(tokenizer_model["vocab"])


def select_retained_token_ids(model_directory: Path, used_token_ids: Array) -> Array:
    """Return the sorted IDs of the used, added, single-character and byte tokens, and of their BPE constituents."""
    tokenizer = json.loads((model_directory / "tokenizer.json").read_bytes())
    tokenizer_model = tokenizer["model"]
    token_to_id = _get_token_to_id(tokenizer_model)
    subword_prefix = re.escape(tokenizer_model.get("continuing_subword_prefix") or "")
    # One character with an optional prefix, such as `a` or `##a`, or a byte fallback token such as `<0x0A>`.
    character_or_byte = re.compile(rf"({subword_prefix})?.|<0x..>", re.DOTALL)

    retained_ids = set(used_token_ids.tolist())
    retained_ids.update(token["id"] for token in tokenizer["added_tokens"])
    retained_ids.update(token_id for token, token_id in token_to_id.items() if character_or_byte.fullmatch(token))
    # BPE produces a merged token only from its two constituents. Reverse order also retains their own constituents.
    for left, right in reversed(tokenizer_model.get("merges", [])):
        if token_to_id[left + right] in retained_ids:
            retained_ids.update((token_to_id[left], token_to_id[right]))
    return np.array(sorted(retained_ids))


def _remap_post_processor(processor: JsonDict, id_mapping: dict[int, int]) -> None:
    for nested_processor in processor.get("processors", []):
        _remap_post_processor(nested_processor, id_mapping)
    for special_token in processor.get("special_tokens", {}).values():
        special_token["ids"] = [id_mapping[token_id] for token_id in special_token["ids"]]
    for name in processor.keys() & {"cls", "sep"}:
        token, token_id = processor[name]
        processor[name] = [token, id_mapping[token_id]]


def _remap_tokenizer(tokenizer: JsonDict, id_mapping: dict[int, int]) -> None:
    """Renumber the contents of a tokenizer.json in place, dropping the tokens that are not in `id_mapping`."""
    model = tokenizer["model"]
    if model["type"] == "Unigram":
        model["vocab"] = [entry for old_id, entry in enumerate(model["vocab"]) if old_id in id_mapping]
        model["unk_id"] = id_mapping.get(model["unk_id"])
    else:
        model["vocab"] = {token: id_mapping[old_id] for token, old_id in model["vocab"].items() if old_id in id_mapping}
    if "merges" in model:
        tokens = model["vocab"].keys()
        # Keep a merge only if both of its constituents and the merged token are retained.
        model["merges"] = [pair for pair in model["merges"] if {*pair, "".join(pair)} <= tokens]
    for added_token in tokenizer["added_tokens"]:
        added_token["id"] = id_mapping[added_token["id"]]
    _remap_post_processor(tokenizer["post_processor"], id_mapping)


def _remap_config(config: JsonDict, id_mapping: dict[int, int]) -> None:
    """Renumber each `*_token_id` in place. An ID that is not in `id_mapping` becomes 0."""
    for key, value in config.items():
        if not key.endswith("_token_id") or value is None:
            continue
        if isinstance(value, list):
            config[key] = [id_mapping.get(old_id, 0) for old_id in value]
        else:
            config[key] = id_mapping.get(value, 0)


def trim_tokenizer(model_directory: Path, retained_token_ids: Array) -> None:
    """Rewrite the tokenizer and configs in `model_directory`, so that token `retained_token_ids[n]` has the ID n."""
    id_mapping = {old_id: new_id for new_id, old_id in enumerate(retained_token_ids.tolist())}
    contents = {}
    for file_name in ("tokenizer.json", "tokenizer_config.json", "config.json", "generation_config.json"):
        if (model_directory / file_name).exists():
            contents[file_name] = json.loads((model_directory / file_name).read_bytes())

    _remap_tokenizer(contents["tokenizer.json"], id_mapping)
    contents["tokenizer_config.json"].pop("added_tokens_decoder", None)
    for file_name in ("config.json", "generation_config.json"):
        if file_name in contents:
            _remap_config(contents[file_name], id_mapping)
    for file_name, content in contents.items():
        (model_directory / file_name).write_text(json.dumps(content, indent=1))
