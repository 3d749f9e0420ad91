from rljob.core.process import serve
from rljob.telemetry.trackers.sender import Sender

serve(Sender())
