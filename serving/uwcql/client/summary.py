"""What `uwcql inspect` says of a live server."""

from typing import Any

from uwcql.client.remote import PolicyClient
from uwcql.protos.card import card_to_dict
from uwcql.protos.errors import PolicyError


def summarize_server(client: PolicyClient) -> dict[str, Any]:
    info = client.info()
    try:
        client.check_health()
        health = "SERVING"
    except PolicyError:
        health = "NOT_SERVING"
    about = {"kind": "server", "health": health, "models": info.names[:], "model": info.name, "version": info.version}
    return about | card_to_dict(info.card)
