"""`python -m rljob_operator`."""

from rljob_operator.main import main

main()
