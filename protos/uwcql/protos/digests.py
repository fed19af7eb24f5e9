"""Telling whether a client and a server mean the same by the numbers that they exchange."""

import zlib

import numpy as np

from uwcql.protos.policy_pb2 import Layout, ModelCard


def layout_of(card: ModelCard) -> Layout:
    bounds = np.array([*card.action_low, *card.action_high], "<f4") + 0  # which turns -0 into 0
    return Layout(
        observations=zlib.crc32("\n".join(card.observation_names).encode()),
        actions=zlib.crc32("\n".join(card.action_names).encode()),
        action_bounds=zlib.crc32(bounds.tobytes()),
    )
