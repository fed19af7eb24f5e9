"""Tokens, keys and certificates, for the client and the server. No error message here quotes a secret."""

import re
from pathlib import Path

from uwcql.protos.errors import PolicyError


def checked_token(token: str) -> str:
    if not re.fullmatch(r"[!-~]{1,4096}", token := token.strip()):
        raise PolicyError("A token must be 1 to 4,096 printable ASCII characters, with no spaces.")
    return token


def read_pem(path: str | Path) -> bytes:
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        raise PolicyError(f"Cannot read a key or certificate file: {error.strerror}. Check its path.") from None
    if b"-----BEGIN " not in content:
        raise PolicyError(f"{path} is not a key or certificate in PEM form.")
    return content
