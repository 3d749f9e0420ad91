from rljob.core.process import serve
from rljob.telemetry.trackers.sender import TrackerWorker

serve(TrackerWorker())
