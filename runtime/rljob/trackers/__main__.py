from rljob.channel import serve
from rljob.trackers.sender import Sender

serve(Sender())
