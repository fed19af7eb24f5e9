"""How much a client may ask of a server. docs/serving.md explains each limit."""

MAX_ROWS = 16_384
LEAST_MESSAGE_LIMIT = 4 * 2**20
MAX_MESSAGE_BYTES = 32 * 2**20
MAX_OPEN_EPISODES = 4096
MAX_LANES = 16_384
MAX_SERVER_LANES = 262_144
MAX_LARGE_REQUESTS = 64
