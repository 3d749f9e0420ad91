"""The public names of what passes between generation, the task and the learner."""

from rljob.core.errors import SkipRow as SkipRow
from rljob.core.types import Episode as Episode
from rljob.core.types import Group as Group
from rljob.core.types import Logprobs as Logprobs
from rljob.core.types import Request as Request
from rljob.core.types import Routing as Routing
from rljob.core.types import Sample as Sample
from rljob.core.types import Sampler
from rljob.core.types import Tokens as Tokens
from rljob.core.types import Transition as Transition

Policy = Sampler
