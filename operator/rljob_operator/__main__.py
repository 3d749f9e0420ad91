"""Runs the operator."""

from rljob_operator.main import main

main()
