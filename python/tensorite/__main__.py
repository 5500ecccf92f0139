"""`python -m tensorite` is the command."""

from _tensorite_command import main

main()
