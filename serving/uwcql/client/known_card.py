"""What a client knows of its server's model card, which a restart may change at any time."""

from collections.abc import Sequence

from uwcql.client.policy import Observation, by_name, is_labelled
from uwcql.protos.card import dict_entries
from uwcql.protos.errors import PolicyError
from uwcql.protos.layout import layout_of
from uwcql.protos.policy_pb2 import GetModelInfoResponse, Layout, ModelCard, ObservationField
from uwcql.protos.tensors import Floats, as_floats


class KnownCard:
    """Requests say which order of columns they were written in, so the server can reorder or refuse them.

    Dicts go with their names. An array is taken to follow the card that the user was last shown, if any, and the
    actions to be read in that card's order, or else in the first one's.
    """

    def __init__(self) -> None:
        self.expected = Layout()
        self.served_version = ""  # that of the latest reply
        self._info = GetModelInfoResponse()
        self._columns: tuple[Sequence[ObservationField], Sequence[str]] = (), ()
        self._is_doubted = True

    def learn(self, info: GetModelInfoResponse) -> None:
        if self.is_empty():
            self.expected = Layout(actions=layout_of(info.card).actions)
        self._columns = dict_entries(info.card), info.card.observation_names[:]
        self._info, self.served_version, self._is_doubted = info, info.version, False

    def show(self) -> ModelCard:
        layout = layout_of(self._info.card)  # but not its bounds, which each training on a table moves a little
        self.expected = Layout(observations=layout.observations, actions=layout.actions)
        return self._info.card

    def is_empty(self) -> bool:
        return not self._info.version

    def is_outdated(self) -> bool:
        return self._is_doubted or self.served_version != self._info.version

    def is_needed_for(self, observation: Observation) -> bool:
        return self._is_doubted and is_labelled(observation)

    def note_refusal(self, code: str) -> None:
        self._is_doubted |= code == "FAILED_PRECONDITION"

    def read(self, observation: Observation) -> tuple[Floats, Sequence[str]]:
        """Its values, and their names if it has any."""
        if not is_labelled(observation):
            return as_floats(observation, "observation"), ()
        entries, names = self._columns
        try:
            return by_name(observation, entries), names
        except PolicyError:
            self._is_doubted = True  # it may suit a new model
            raise
