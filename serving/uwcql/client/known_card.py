"""What a client knows of its server's model card, which a restart may change at any time."""

from collections.abc import Sequence

from uwcql.client.policy import Observation, by_name, is_labelled
from uwcql.protos.card import dict_entries
from uwcql.protos.digests import layout_of
from uwcql.protos.errors import PolicyError
from uwcql.protos.policy_pb2 import GetModelInfoResponse, Layout, ModelCard, ObservationField
from uwcql.protos.tensors import Floats, as_floats


class KnownCard:
    """The last card that a client fetched, and `expected`: digests of the columns that its user's code was written for.

    Requests carry `expected`, so that a server with other columns refuses them. Dicts go with their names instead.
    Arrays and actions keep the order that the client first met, until `accept`.
    """

    def __init__(self) -> None:
        self.expected = Layout()  # without the action bounds, which each training on a table moves a little
        self.served_version = ""  # that of the latest reply
        self._info = GetModelInfoResponse()
        self._columns: tuple[Sequence[ObservationField], Sequence[str]] = (), ()
        self._is_doubted = True  # there is no card yet, or an error hints that the model has changed
        self._may_send_arrays = False  # the user has seen the card or sent an array, so the columns' order matters

    def learn(self, info: GetModelInfoResponse) -> None:
        """Keep a card that was just fetched."""
        self._columns = dict_entries(info.card), info.card.observation_names[:]
        self._info, self.served_version, self._is_doubted = info, info.version, False
        self.meet(layout_of(info.card))

    def meet(self, layout: Layout) -> None:
        """Expect this layout from now on, in those parts that nothing is expected of yet."""
        observations = self.expected.observations or (layout.observations if self._may_send_arrays else 0)
        self.expected = Layout(observations=observations, actions=self.expected.actions or layout.actions)

    def show(self) -> ModelCard:
        """The card, for the user. They may write arrays in its order, so that order is expected from now on."""
        if not self.expected.observations:
            self._may_send_arrays = True
            self.meet(layout_of(self._info.card))
        return self._info.card

    def accept(self) -> None:
        """Expect the latest card's order from now on."""
        self.expected = Layout()
        self.show()

    def is_empty(self) -> bool:
        return not self._info.version

    def is_outdated(self) -> bool:
        return self._is_doubted or self.served_version != self._info.version

    def is_needed_for(self, observation: Observation) -> bool:
        """Whether the card must be fetched before this observation can be read."""
        return self._is_doubted and is_labelled(observation)

    def note_refusal(self, code: str) -> None:
        self._is_doubted |= code == "FAILED_PRECONDITION"

    def read(self, observation: Observation) -> tuple[Floats, Sequence[str]]:
        """An observation's values, and the names of their columns if it was given by name."""
        if not is_labelled(observation):
            self._may_send_arrays = True
            return as_floats(observation, "observation"), ()
        entries, names = self._columns
        try:
            return by_name(observation, entries), names
        except PolicyError:
            self._is_doubted = True  # it may suit a new model
            raise
