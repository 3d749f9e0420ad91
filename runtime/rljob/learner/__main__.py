"""The learner's process, which the coordinator starts."""

import logging

from transformers.utils.logging import disable_progress_bar

from rljob.channel import serve
from rljob.learner.learner import Learner

logging.basicConfig(format="%(asctime)s learner %(levelname)s %(message)s")
logging.getLogger("rljob").setLevel(logging.INFO)
disable_progress_bar()
serve(Learner())
