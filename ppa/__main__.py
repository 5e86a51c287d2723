"""Runs the `ppa` command as `python -m ppa`."""

from ppa.cli.main import main

main()
