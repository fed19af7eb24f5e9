"""Each algorithm is one file here, which defines `ALGORITHM`, and its name in `NAMES`.

This imports nothing, so that `uwcql --help` can list the names without waiting for torch.
"""

NAMES = ("uwcql", "paper", "cql", "td3bc", "fisher-brc", "bc")

# The variants of UWCQL are chosen with the setting `preset`, and all the others with `algo`.
PRESETS = ("paper",)
ALGOS = tuple(name for name in NAMES if name not in PRESETS)
