"""All invariants, in the order in which the summary names their kinds."""

from conformance._audit.worker.invariants.broadcasting import Broadcasting
from conformance._audit.worker.invariants.cached_casts import CachedCasts
from conformance._audit.worker.invariants.clipping_order import ClippingOrder
from conformance._audit.worker.invariants.evaluation import Evaluation
from conformance._audit.worker.invariants.followers import Followers
from conformance._audit.worker.invariants.fresh_gradients import FreshGradients
from conformance._audit.worker.invariants.information_flow import InformationFlow
from conformance._audit.worker.invariants.invariant import Invariant
from conformance._audit.worker.invariants.loss_inputs import LossInputs
from conformance._audit.worker.invariants.modes import Modes
from conformance._audit.worker.invariants.randomness import Randomness
from conformance._audit.worker.invariants.schedule_order import ScheduleOrder
from conformance._audit.worker.invariants.ties import Ties
from conformance._audit.worker.invariants.token_weights import TokenWeights
from conformance._audit.worker.invariants.update_count import UpdateCount

INVARIANTS: tuple[type[Invariant], ...] = (
    InformationFlow,
    *(FreshGradients, ClippingOrder, TokenWeights),
    *(LossInputs, Broadcasting),
    *(Modes, Evaluation),
    *(UpdateCount, CachedCasts, Ties, Followers, ScheduleOrder),
    Randomness,
)
