"""Import this before our dependencies: it stops them from reporting usage to their vendors."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # Minari downloads through huggingface_hub
