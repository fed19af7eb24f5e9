"""What `inspect` says of a policy file or a live server."""

from typing import Any

from uwcql.client import PolicyClient, PolicyError
from uwcql.protos.card import card_to_dict
from uwcql.serving.runtime.local import LocalPolicy


def summarize_file(path: str) -> dict[str, Any]:
    model = LocalPolicy(path).model
    return {"kind": "policy", "version": model.version, **card_to_dict(model.card)}


def summarize_server(client: PolicyClient) -> dict[str, Any]:
    info = client.info()
    try:
        client.check_health()
        health = "SERVING"
    except PolicyError:
        health = "NOT_SERVING"
    about = {"kind": "server", "health": health, "models": info.names[:], "model": info.name, "version": info.version}
    return about | card_to_dict(info.card)
