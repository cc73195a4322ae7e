"""`python -m unitprune` is the `unitprune` command."""

from unitprune.cli.main import main

if __name__ == "__main__":
    main()
