"""What `uwcql inspect` says of a policy file."""

from typing import Any

from uwcql.protos.card import card_to_dict
from uwcql.serving.runtime.local import LocalPolicy


def summarize_file(path: str) -> dict[str, Any]:
    model = LocalPolicy(path).model
    return {"kind": "policy", "version": model.version, **card_to_dict(model.card)}
